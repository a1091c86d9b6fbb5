from medreport.commands.main import main

main()

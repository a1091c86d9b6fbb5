"""The command line. Each command imports its work when it runs, so that `--help` stays quick."""

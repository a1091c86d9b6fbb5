"""The functions of `import medreport`. Each imports its work only when it is called."""

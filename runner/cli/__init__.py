"""The command line. Parsing imports no torch; each verb's module is imported when it runs."""

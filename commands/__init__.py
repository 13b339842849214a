"""The verbs of `cmbn` that have no script of their own. None loads torch before its arguments are checked."""

"""The subcommands of `cmbn detector`: the same engine, with Darknet's printed lines and output files."""

"""From files and tables in memory to rows that know where they came from. One file per format."""

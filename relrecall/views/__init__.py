"""The blocks that pages are made of, and their forms as figures, markup and files. They know no result."""

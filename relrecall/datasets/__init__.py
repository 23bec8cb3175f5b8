"""Examples and facts: readers, downloads, the bundled samples and Wikidata."""

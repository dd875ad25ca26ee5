"""Reports torch's calls to the watchdog's recorder. Nothing is installed in an unwatched job."""

"""Works out from the unfinished calls who waits for whom, and whether that can ever end."""

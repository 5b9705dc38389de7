"""Tables that are bounded in bytes and shared fairly between keys, and the room of each."""

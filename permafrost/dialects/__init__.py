"""Internal. Wire formats: splitting a body, reading usage, wording an error."""

"""Internal. Experiments that find out how a provider really caches, and what its model obeys."""

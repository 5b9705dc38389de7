"""What a notice and `status` say of each fault of the store."""

STORE_FAULTS = {
    "locked": "Another program has the database locked. End that program.",
    "damaged": "The database is damaged. Restore a backup.",
    "full": "The database's disk is full. Free some room.",
    "replaced": "The database was deleted, emptied or replaced. Put it back, or restore a backup.",
    "unavailable": "The database does not answer, or takes no rows. The service's log says why.",
}

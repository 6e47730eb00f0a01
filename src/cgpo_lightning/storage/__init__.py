"""Files: reading tables, writing atomically, and the cache of sharded stages."""

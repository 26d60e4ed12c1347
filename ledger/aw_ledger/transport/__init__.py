"""Gets commands to the right Redis server: the only one, Sentinel's master, or a Cluster's shard."""

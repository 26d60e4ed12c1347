"""Gets commands to the right Redis server: the only one, Sentinel's master, a Cluster's shard, or the embedded one."""

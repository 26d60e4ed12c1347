-- Fails if Redis would refuse a turn's writes.

redis.call('SET', keys.probe, 1)
redis.call('DEL', keys.probe)
return {}

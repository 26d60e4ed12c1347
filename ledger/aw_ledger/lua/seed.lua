-- Gives a session that has no turns its earlier ones, under its lease. See `Ledger.seed`.
-- uses: session unrecorded

local lease, session = check_lease()
if lease ~= 'held' then return LEASE_LOST end
if args.position < (session.forgotten or '') or redis.call('EXISTS', keys.history) == 1 then return {} end
for number = 1, args.turns do redis.call('RPUSH', keys.history, args['turn' .. number]) end
expire(keys.history, lifetime(session.keep))
redis.call('HDEL', RECORDED, '')  -- The record takes the whole history of a session that isn't in step.
return {}

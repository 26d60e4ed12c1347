-- Stores an attachment, with the position of the latest request that brought it. See `Ledger.attach`.
-- uses: session records

local session = read_hash(keys.session)
if args.position < (session.forgotten or '') then return {} end
local latest = redis.call('HGET', keys.attachment, 'position') or ''
redis.call('HSET', keys.attachment, 'body', args.data, 'position', latest > args.position and latest or args.position)
keep_record(keys.attachment, lifetime(session.keep))
return {}

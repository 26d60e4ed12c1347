-- Answers a requester that is waiting, and leaves its run open. See `Notices.owe_response`.
-- uses: session records notices

local session = read_hash(keys.session)
if args.token and session.token ~= args.token then return LEASE_LOST end
allow_when_full()
if session.run ~= args.run_id or not session.requester then return {} end
if args.heard then redis.call('HDEL', ROUTES, args.heard) end
owe_response(session.requester, args.run_id, args.body, false)
return {}

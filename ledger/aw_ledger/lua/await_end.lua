-- Adds a duplicate's route to those that hear the open run's outcome. See `Notices.await_end`.
-- uses: session records notices

local session, result = read_hash(keys.session), read_hash(keys.result)
if session.requester ~= args.dispatch or result.hold ~= 'held' or redis.call('HLEN', ROUTES) >= MAX_WAITING then
  return answer {body = result.body}
end
redis.call('HSET', ROUTES, args.route_key, args.route)
if result.route == '' then redis.call('HSET', keys.result, 'route', args.route_key) end
expire(ROUTES, lifetime(session.keep))
return {}

-- Adds a session to a user's list, where its score says until when it is needed. See `Users.list_session`.

local milliseconds = 2 * KEPT_MS + args.park_ms
if failed(redis.pcall('ZREMRANGEBYSCORE', keys.sessions, 0, digits(now_ms))) then redis.call('DEL', keys.sessions) end
local before = tonumber(redis.call('ZSCORE', keys.sessions, args.session))
if now_ms + milliseconds > (before or 0) then
  redis.call('ZADD', keys.sessions, digits(now_ms + milliseconds), args.session)
end
keep_at_least(keys.sessions, milliseconds)
return answer {forgotten = try_to_read_hash(keys.owner).forgotten, added = not before}

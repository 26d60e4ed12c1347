-- A sender whose claim has lapsed may only have been waiting for Redis, unless the caller has found it `calm`.
local token, calm = ARGV[1], tonumber(ARGV[2])

allow_when_full()
for i = 3, #ARGV do redis.call('HDEL', OUTBOX, 'd:' .. ARGV[i], 'b:' .. ARGV[i], 'c:' .. ARGV[i]) end
local found = {}
for _, field in ipairs(token == '' and {} or hash_part(OUTBOX, 1)) do
  local id = string.match(field, '^d:(.*)')
  if id then
    local data, body, claim = unpack(redis.call('HMGET', OUTBOX, field, 'b:' .. id, 'c:' .. id))
    local holder, lapses = string.match(claim or '', '(%S+) (%d+)')
    local ours = not holder or holder == token or (tonumber(lapses) <= now and calm >= LEASE)
    if ours then
      redis.call('HSET', OUTBOX, 'c:' .. id, string.format('%s %d', token, now + LEASE * 1000))
    end
    found[#found + 1] = {id, data, body or '', ours and 1 or 0}
  end
end
return found

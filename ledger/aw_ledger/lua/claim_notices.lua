-- Reads a session's notices, and claims for a lease each that no other replica is sending. See `Notices.claim`.
-- uses: session records notices

-- A sender whose claim has lapsed may only have been waiting for Redis, unless Redis has been healthy meanwhile.
local function may_claim(claim)
  local sender, lapses = string.match(claim or '', '(%S+) (%d+)')
  return not sender or sender == args.token or (tonumber(lapses) <= now and args.redis_healthy_ms >= LEASE_MS)
end

allow_when_full()
local outbox, found = try_to_read_hash(OUTBOX), {}
for name, data in pairs(outbox) do
  local id = string.match(name, '^d:(.*)')
  local ours = id and may_claim(outbox['c:' .. id])
  if ours then redis.call('HSET', OUTBOX, 'c:' .. id, args.token .. ' ' .. digits(lease_end())) end
  if id then found[#found + 1] = answer {id = id, data = data, outcome = outbox['b:' .. id], ours = ours} end
end
return answer {notices = found}

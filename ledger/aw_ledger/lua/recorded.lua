-- Lets journals expire again, now that the record has them. See `Unrecorded.clear`.
-- uses: session records unrecorded

allow_when_full()
local session = try_to_read_hash(keys.session)
for id, mark in pairs(args.marks) do
  if redis.call('HGET', UNRECORDED, id) == mark then
    redis.call('HDEL', UNRECORDED, id)
    local is_refusal = string.sub(id, -1) == 'r'
    keep_record(keys.session .. ':journal:' .. id, id == session.run and lifetime(session.keep) or is_refusal and 1 or ENDED_RUN_MS)
  end
end
local last = tonumber(redis.call('ZRANGE', keys.records, -1, -1, 'WITHSCORES')[2]) or 0
expire(keys.records, math.max(last - now_ms, KEPT_MS))
expire(SHARED, math.max(last - now_ms, ENDED_RUN_MS))
return answer {more = redis.call('EXISTS', UNRECORDED) == 1}

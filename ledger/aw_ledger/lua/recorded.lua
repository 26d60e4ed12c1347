-- Lets journals expire again, now that the record has them. See `Unrecorded.clear`.
-- uses: session records unrecorded

allow_when_full()
local session = try_to_read_hash(keys.session)
for id, mark in pairs(args.marks) do
  if redis.call('HGET', UNRECORDED, id) == mark then
    redis.call('HDEL', UNRECORDED, id)
    keep_record(keys.session .. ':journal:' .. id, id == session.run and lifetime(session.keep) or RESULT_MS)
  end
end
local last = tonumber(redis.call('ZRANGE', keys.records, -1, -1, 'WITHSCORES')[2]) or 0
expire(keys.records, math.max(last - now_ms, RESULT_MS, SESSION_MS))
return answer {more = redis.call('EXISTS', UNRECORDED) == 1}

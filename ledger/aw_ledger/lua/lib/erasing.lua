-- What a session's forget has in common with a user's forget in a session that others share.

local function erase_journal(key)
  redis.pcall('ZREM', keys.records, key)
  return redis.call('UNLINK', key) > 0
end

-- A result stays, as a tombstone, so that its dispatch can't repeat an effect.
local function erase_result(key, tombstone, position)
  local final = redis.call('HGET', key, 'effects') or '1'
  redis.call('HSET', key, 'body', tombstone, 'final', final, 'through', position)
end

local function end_idle_run(session, tombstone)
  erase_journal(keys.session .. ':journal:' .. session.run)
  if session.unfinished then  -- It may have had an effect, so it must never run again.
    local result = {position = session.asked, delivery = 0, final = true, effects = true}
    store_result(result_key(session.owner), result, tombstone, RESULT_MS)
  end
  if session.progress > 0 and args.notice then post_notice(args.notice_id, args.notice, tombstone) end
  if session.requester then owe_response(session.requester, session.run, tombstone, true) end
  close_run(session.owner)
  session.keep = nil
  set('token', args.token, 'expires', 0)
end

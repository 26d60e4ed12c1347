-- Erases one user's turns from a session that others share. See `Users.erase_turns`.
-- uses: session records notices users erasing

allow_when_full()
local session, erased = load_session(), {}
if is_later_format(session.format) then return LATER_FORMAT end
assert(not session.unlisted, 'the list of records is damaged, so some turns may have been missed')
for _, id in ipairs(args.runs) do erased[id] = true end
local ends_run = session.run and erased[session.run]

if (session.token or '') .. ' ' .. (redis.call('HGET', keys.session, 'expires') or '') ~= args.last_lease then
  return {}
end

local function replace(key, value)
  redis.call('SET', key, value, 'XX', 'KEEPTTL')
end

local function replace_history()
  local key = keys.session .. ':history'
  local milliseconds = redis.call('PTTL', key)
  redis.call('DEL', key)
  for number = 1, args.turns do redis.call('RPUSH', key, args['turn' .. number]) end
  if milliseconds > 0 then expire(key, milliseconds) end
end

local function replace_results()
  for _, dispatch in ipairs(args.results) do
    local key, body = result_key(dispatch), args['result ' .. dispatch]
    if redis.call('EXISTS', key) == 1 then
      if body then redis.call('HSET', key, 'body', body) else erase_result(key, args.tombstone, args.position) end
    end
  end
end

if ends_run then end_idle_run(session, args.tombstone) end
for _, id in ipairs(args.runs) do erase_journal(keys.session .. ':journal:' .. id) end
for _, id in ipairs(args.journals) do replace(keys.session .. ':journal:' .. id, args['journal ' .. id]) end
for _, digest in ipairs(args.attachments) do redis.call('UNLINK', keys.session .. ':attachment:' .. digest) end
replace_history()
replace_results()
redis.pcall('HDEL', USERS, args.user)
if args.first_kept then note_user(args.user, args.first_kept, false) end
unset('reserved')
set('format', FORMAT, 'token', args.token, 'expires', 0)
expire(keys.session, lifetime(session.keep))
return answer {erased = true}

-- Erases what a session has stored. See `Ledger.erase`.
-- The session's own hash stays: it has no user's text, and it fences a holder that has stalled.
-- uses: session records notices users erasing

local position, tombstone, found_any = args.position, args.tombstone, false

local function erase(key)
  if redis.call('UNLINK', key) > 0 then found_any = true end
end

-- Drops the queue entries that can't be read and, if that isn't enough, the whole hash.
local function repaired_session()
  for name, value in pairs(try_to_read_hash(keys.session)) do
    if string.sub(name, 1, 2) == 'q:' and not read_entry(value) then unset(name) end
  end
  if not pcall(load_session) then
    redis.call('DEL', keys.session)
    set('token', args.token, 'expires', 0)
  end
  return load_session()
end

local function drop_earlier_waiters(session)
  for dispatch, entry in pairs(session.queue) do
    if entry.position < position and not holds_lease(session, dispatch) then
      found_any = true
      unset('q:' .. dispatch)
    end
  end
end

local function erase_result_or_attachment(key)
  local fields = redis.pcall('HMGET', key, 'position', 'origin')
  local is_earlier = fields[1] and (fields[2] or fields[1]) < position
  if failed(fields) or (is_earlier and is_attachment(key)) then
    erase(key)
  elseif is_earlier then
    erase_result(key, tombstone, position)
  elseif not fields[1] then
    redis.call('HDEL', key, 'why')
  end
end

local function erase_text(session, records)
  for _, key in ipairs {keys.history, keys.session .. ':notes', keys.session .. ':facts', SHARED} do erase(key) end
  unset('trimmed', 'notes')
  for name in pairs(try_to_read_hash(OUTBOX)) do
    if string.sub(name, 1, 2) == 'b:' then redis.call('HSET', OUTBOX, name, tombstone) end
  end
  for _, key in ipairs(records) do
    if not string.find(key, '}:journal:', 1, true) then
      erase_result_or_attachment(key)
    elseif key ~= keys.session .. ':journal:' .. (session.run or '') then
      found_any = erase_journal(key) or found_any
    end
  end
  if not session.run or run_precedes(session, position) then
    redis.call('DEL', USERS)
    unset('anonymous')
  end
end

-- Dead letters may outlast the session, so the position is also kept in a key that lasts as long as they do.
local function remember_forget(session, waits_for_holder)
  set('forgotten', position, 'tombstone', tombstone, 'erased', flag(found_any), 'erasing', flag(waits_for_holder))
  expire(keys.session, lifetime(session.keep))
  local lasting = keys.session .. ':forgotten'
  if position > (redis.call('GET', lasting) or '') then redis.call('SET', lasting, position, 'PX', digits(RETRY_MS)) end
end

allow_when_full()
if is_later_format(try_to_read_hash(keys.session).format) then return LATER_FORMAT end
for user in pairs(args.user ~= '' and read_users() or {}) do
  if user ~= args.user then return answer {kind = 'shared'} end
end
for _, key in ipairs {keys.session .. ':recorded', keys.session .. ':unrecorded'} do
  if failed(redis.pcall('HLEN', key)) then erase(key) end
end
local readable, session = pcall(load_session)
local records = redis.pcall('ZRANGE', keys.records, 0, -1)
local damaged = not readable or failed(records) or session.unlisted
if damaged then  -- The caller has to find the session's records by a scan.
  if not args.scanned then return answer {kind = 'scan'} end
  -- What has been stored since the scan is in the list, which the first such write has mended.
  for _, key in ipairs(records) do table.insert(args.scanned, key) end
  session, records = repaired_session(), args.scanned
end

if session.forgotten > position then position = session.forgotten end
local repeated, run_is_earlier = session.forgotten == position, run_precedes(session, position)
local ends_run = run_is_earlier and not session.leased
if ends_run and session.progress > 0 and args.notice_id and args.notice_id ~= session.run .. ' ' .. session.progress then
  return answer {kind = 'changed'}
end
found_any = damaged or run_is_earlier or (repeated and session.erased == '1')

if ends_run then
  end_idle_run(session, tombstone)
elseif run_is_earlier then
  redis.call('HSETNX', keys.session, 'cancel', 1)
end
drop_earlier_waiters(session)
-- Once this forget has been through with nobody at work, whatever is stored came after it.
if not (repeated and session.erasing == '0') then
  erase_text(session, records)
  if damaged then
    for _, key in ipairs(records) do
      if redis.call('EXISTS', key) == 1 then list_record(key, SESSION_MS) end
    end
    unset('unlisted')
  end
end
local waits_for_holder = run_is_earlier and session.leased
remember_forget(session, waits_for_holder)
return answer {kind = waits_for_holder and 'at work' or found_any and 'erased' or 'nothing'}

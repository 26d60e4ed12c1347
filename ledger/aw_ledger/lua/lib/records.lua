-- A session's journals and results, and `keys.records`, which lists those and its attachments for a forget.
--
-- The journal of a run that has ended is packed, and refers to parts in the hash `:shared`. See `packing.py`.
--
-- A result is a hash. Its fields:
--   format, body, at, token   the response, when it was stored, and the lease under which
--   position, delivery        the message and the delivery that it was made for
--   origin                    where its run was first requested, if that was before `position`
--   final                     every copy of the dispatch gets this response
--   through                   if not final: copies up to this position get it, and so do those waiting at `at`
--   effects                   to run the dispatch again would repeat something
--   plain                     it tells of no effect, park or takeover, so it may be sent before it is replicated
--   hold, route               for a requester that waits for the run's end: see `Hold` in `records.py`
-- Before it has a body, it may have these marks:
--   cancelled, why            copies up to this position are to end `cancelled`; who asked
--   queued                    the dispatch is set aside with no queue entry, since the queue was full
--   first, run, park          for a cancel or a forget: see `first_copy.lua` and `cancel.lua`

local SHARED = keys.session .. ':shared'

local function result_key(dispatch)
  return keys.session .. ':result:' .. dispatch
end

local function is_attachment(key)
  return string.find(key, '}:attachment:', 1, true)
end

local function answers(result, position)
  return result.final == '1' or position <= (result.through or '')
end

local function list_record(key, milliseconds)
  if failed(redis.pcall('ZREMRANGEBYSCORE', keys.records, 0, digits(now_ms))) then
    redis.call('DEL', keys.records)
    set('unlisted', 1)
  end
  redis.call('ZADD', keys.records, digits(now_ms + milliseconds), key)
  keep_at_least(keys.records, math.max(KEPT_MS, milliseconds))
end

-- Sets the lifetime of a record that exists, and lists it.
local function keep_record(key, milliseconds)
  if expire(key, milliseconds) then list_record(key, milliseconds) end
end

-- `keys.journal` stays until the record has it. See `unrecorded.lua`.
local function owe_the_record(run_id, position, length, lasting)
  local owed = keys.session .. ':unrecorded'
  redis.call('HSET', owed, run_id, table.concat({digits(now), position, digits(length), lasting}, ' '))
  expire(owed, UNRECORDED_MS)
  keep_record(keys.journal, UNRECORDED_MS)
end

-- Writes `args.events` at `args.offset`. False if Redis has lost some of what comes before.
local function write_journal(milliseconds)
  local length = redis.pcall('STRLEN', keys.journal)
  -- A message that comes again once its result has expired begins its run anew.
  if failed(length) or args.parts or (length > 0 and redis.call('GETRANGE', keys.journal, 0, 0) == '\0') then
    redis.call('DEL', keys.journal)
    length = 0
  end
  if length < args.offset then return false end
  if length == 0 and args.events ~= '' then
    redis.call('SET', keys.journal, args.events)  -- SETRANGE would allocate twice the room.
  elseif args.events ~= '' then
    redis.call('SETRANGE', keys.journal, args.offset, args.events)
  end
  expire(keys.journal, milliseconds)
  return true
end

local function store_result(key, result, body, milliseconds)
  local cancelled = try_to_read_hash(key).cancelled or ''
  redis.call('DEL', key)
  redis.call('HSET', key, 'format', FORMAT, 'body', body, 'at', digits(now), 'token', args.token,
    'position', result.position, 'delivery', result.delivery,
    'through', cancelled > result.position and cancelled or result.position,
    'final', flag(result.final), 'effects', flag(result.effects), 'plain', flag(result.plain))
  if (result.origin or '') ~= '' then redis.call('HSET', key, 'origin', result.origin) end
  keep_record(key, milliseconds)
  if result.final then  -- See `watch.lua`.
    redis.call('SET', (string.gsub(key, '}:result:', '}:letter:')), result.position, 'XX', 'KEEPTTL')
  end
end

-- A session's requests that are set aside: a sorted set in stream order, which exists if the session has `aside`.
-- Each member is "position dispatch due latest since kind overflow reference":
--   due, latest   when the stream will deliver it again unasked, and the latest that this may be, in milliseconds
--   since         when it first had to wait, in microseconds
--   overflow      1 if it found the session's queue full. Any other also has a queue entry, until it is due

local ASIDE = keys.session .. ':aside'
local EXEMPT, HURRIED, ORDINARY, BLOCKED, OVER = 0, 1, 2, 3, 4  -- See `Rank` in `records.py`.

-- The requests after a bound, or before it if `reversed`. They are only hints, so a damaged set is dropped.
local function list_aside(bound, count, reversed)
  local members = reversed and redis.pcall('ZRANGE', ASIDE, bound, '-', 'BYLEX', 'REV', 'LIMIT', 0, count)
    or redis.pcall('ZRANGE', ASIDE, bound, '+', 'BYLEX', 'LIMIT', 0, count)
  local found, damaged = {}, failed(members)
  for i, member in ipairs(members) do
    local position, dispatch, due, latest, since, kind, overflow, reference =
      string.match(member, '^(%S+) (%S+) (%d+) (%d+) (%d+) (%a+) (%d) (%S+)$')
    damaged = damaged or not position
    found[i] = {
      member = member, position = position, dispatch = dispatch, due = tonumber(due), latest = tonumber(latest),
      since = tonumber(since), kind = kind, overflow = overflow == '1', reference = reference,
    }
  end
  if damaged then redis.call('DEL', ASIDE) end
  return damaged and {} or found
end

local function find_aside(position)
  local found = list_aside('[' .. position, 1)[1]
  return found and found.position == position and found or nil
end

local function drop_aside(item)
  if item then redis.call('ZREM', ASIDE, item.member) end
  if redis.call('EXISTS', ASIDE) == 0 then unset('aside') end
end

-- The first request that is still set aside, apart from the one at position `except`. An overdue request has come
-- back by itself, and its queue entry stands for it. With no such entry, it counts until `horizon` has passed it.
local function first_aside(except, horizon)
  for _ = 1, MAX_WAITING do
    local found = list_aside('-', 2)
    local first = found[1] and found[1].position == except and found[2] or found[1]
    if not first or first.position == except then return nil end
    if first.due > (first.overflow and horizon or now_ms) then return first end
    redis.call('ZREM', ASIDE, first.member)
  end
end

-- This holds even once the request is recalled. The nak that set it aside may reach the stream after the recall,
-- and if no heartbeat follows that nak, the message comes back only when it is due.
local function keep_until_due(entry, item)
  entry.expires = math.max(entry.expires, (item.due + LEASE_MS) * 1000)
end

local function save_aside(session, item)
  if item.member then redis.call('ZREM', ASIDE, item.member) end
  item.member = string.format('%s %s %d %d %d %s %s %s', item.position, item.dispatch, item.due, item.latest,
    item.since, item.kind, flag(item.overflow), item.reference)
  redis.call('ZADD', ASIDE, 0, item.member)
  local entry = session.queue[item.dispatch]
  if entry then
    keep_until_due(entry, item)
    save_entry(item.dispatch, entry)
  end
end

local function rank_of(session, item)
  local result = try_to_read_hash(result_key(item.dispatch))
  local answered = answers(result, item.position) or item.since <= (tonumber(result.at) or 0)
  local cancelled = session.progress == 0 and item.position <= (result.cancelled or '')
  if answered or cancelled or item.position < session.forgotten then return OVER end
  if item.kind ~= 'turn' then return EXEMPT end
  return item.position < (session.hurry or '') and HURRIED or ORDINARY
end

-- With `delays`, the stream has yet to be told when the request is due.
local function hint_of(item, rank, delays)
  return answer {
    position = item.position, reference = item.reference, due = item.due, rank = rank,
    delay_ms = delays and item.due - now_ms,
  }
end

-- The hint of the first request that is set aside, unless a request in some replica's hands is ahead of it.
local function next_hint(session)
  local first = first_aside('', 0)
  if not first then return nil end
  if owns_unfinished_run(session, first.dispatch) and session.asked == first.position then
    return hint_of(first, EXEMPT)
  end
  if session.leased or (session.unfinished and session.queue[session.owner]) then return nil end
  for _, entry in pairs(session.queue) do
    if entry.position < first.position then return nil end
  end
  return hint_of(first, rank_of(session, first))
end

-- A session's requests are due in order, so that they come back in order even if Redis forgets them.
local function postpone_followers(session, item, hints)
  local last = item
  for _, later in ipairs(list_aside('(' .. item.member, MAX_WAITING)) do
    if later.due > last.due then break end
    local due = math.min(last.due + ASIDE_GAP_MS, later.latest, now_ms + MAX_ASIDE_MS)
    if later.due > now_ms + LAST_CALL_MS and due > later.due and not owns_unfinished_run(session, later.dispatch) then
      later.due, last = due, later
      save_aside(session, later)
      hints[#hints + 1] = hint_of(later, BLOCKED, true)
    end
  end
end

-- Returns the request's hint, and then the hints of the session's others whose rank or time this has changed.
local function set_aside(session, item, delay, blocked)
  local before = list_aside('(' .. item.position, 1, true)[1]
  local earliest = math.max(now_ms + delay, before and before.due + ASIDE_GAP_MS or 0)
  item.due = math.min(earliest, item.latest, now_ms + MAX_ASIDE_MS)
  set('aside', 1)
  save_aside(session, item)
  expire(ASIDE, HINT_MS)
  local rank = blocked and BLOCKED or rank_of(session, item)
  local hints = {hint_of(item, rank == OVER and EXEMPT or rank, true)}
  postpone_followers(session, item, hints)
  if item.kind == 'resume' and item.position > (session.hurry or '') then
    session.hurry = item.position
    set('hurry', item.position)
    if blocked then hints[#hints + 1] = next_hint(session) end
  end
  return hints
end

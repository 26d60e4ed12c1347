-- A session's requests that are set aside: a sorted set in stream order, which exists if the session has `aside`.
-- Each is "position dispatch due latest since kind overflow reference", with `due` and `latest` in milliseconds.
-- Each also has a queue entry that lasts until it is due, which is all that the first release knows. One that found
-- the queue full has none, and has `overflow` instead.

local ASIDE, ms = KEYS[1] .. ':aside', math.floor(now / 1000)
local EXEMPT, HURRIED, ORDINARY, BLOCKED, OVER = 0, 1, 2, 3, 4

-- Those after a position, or before it if `reversed`. They are only hints, so damage is dropped.
local function list_aside(bound, count, reversed)
  local stored = reversed and redis.pcall('ZRANGE', ASIDE, bound, '-', 'BYLEX', 'REV', 'LIMIT', 0, count)
    or redis.pcall('ZRANGE', ASIDE, bound, '+', 'BYLEX', 'LIMIT', 0, count)
  local found = {}
  for _, member in ipairs(stored) do
    local position, dispatch, due, latest, since, kind, overflow, reference =
      string.match(member, '^(%S+) (%S+) (%d+) (%d+) (%d+) (%a+) (%d) (%S+)$')
    if not position then stored.err = 'damaged' end
    found[#found + 1] = {
      member = member, position = position, dispatch = dispatch, due = tonumber(due), latest = tonumber(latest),
      since = tonumber(since), kind = kind, overflow = overflow == '1', reference = reference,
    }
  end
  if failed(stored) then redis.call('DEL', ASIDE) end
  return failed(stored) and {} or found
end

local function find_aside(position)
  local found = list_aside('[' .. position, 1)[1]
  return found and found.position == position and found or nil
end

-- One that is overdue has come back, and its queue entry says whether it is still waiting. One with no entry is
-- waited for until `horizon` has passed it.
local function first_aside(but, horizon)
  for _ = 1, MAX_WAITING do
    local found = list_aside('-', 2)
    local first = found[1] and found[1].position == but and found[2] or found[1]
    if not first or first.position == but then return nil end
    if first.due > (first.overflow and horizon or ms) then return first end
    redis.call('ZREM', ASIDE, first.member)
  end
end

local function store_aside(item, queue)
  if item.member then redis.call('ZREM', ASIDE, item.member) end
  item.member = string.format('%s %s %d %d %d %s %d %s', item.position, item.dispatch, item.due, item.latest,
    item.since, item.kind, item.overflow and 1 or 0, item.reference)
  redis.call('ZADD', ASIDE, 0, item.member)
  local entry = queue[item.dispatch]
  if entry then
    entry.expires = math.max(entry.expires, (item.due + LEASE) * 1000)
    redis.call('HSET', KEYS[1], 'q:' .. item.dispatch, packed(entry))
  end
end

local function rank_of(item, session)
  if item.position < session.forgotten then return OVER end
  local result = redis.pcall('HMGET', KEYS[1] .. ':result:' .. item.dispatch, 'final', 'through', 'cancelled', 'at')
  local answered = result[1] == '1' or item.position <= (result[2] or '') or item.since <= (tonumber(result[4]) or 0)
  if answered or (session.progress == 0 and item.position <= (result[3] or '')) then return OVER end
  if item.kind ~= 'turn' then return EXEMPT end
  return item.position < (session.hurry or '') and HURRIED or ORDINARY
end

local function hint_of(item, rank, tell_stream)
  return {item.position, item.reference, item.due, rank, tell_stream and item.due - ms or 0}
end

-- The first, unless a request that somebody holds is ahead of it.
local function next_aside(session, queue)
  local first = first_aside('', 0)
  if not first then return nil end
  local rank = rank_of(first, session)
  if session.unfinished and session.owner == first.dispatch and session.asked == first.position then
    return hint_of(first, EXEMPT)
  end
  if session.leased or (session.unfinished and queue[session.owner]) then return nil end
  for _, entry in pairs(queue) do
    if entry.position < first.position then return nil end
  end
  return hint_of(first, rank)
end

-- They are due in order, so that they come back in order if Redis forgets them.
local function set_aside(item, delay, rank, session, queue)
  local before = list_aside('(' .. item.position, 1, true)[1]
  item.due = math.min(math.max(ms + delay, before and before.due + ASIDE_GAP or 0), item.latest, ms + MAX_ASIDE)
  redis.call('HSET', KEYS[1], 'aside', 1)
  store_aside(item, queue)
  redis.call('PEXPIRE', ASIDE, HINT_LIFE)
  local reply, last = {'aside', hint_of(item, rank or rank_of(item, session) % OVER, true)}, item
  for _, later in ipairs(list_aside('(' .. item.member, MAX_WAITING)) do
    if later.due > last.due then break end
    local due = math.min(last.due + ASIDE_GAP, later.latest, ms + MAX_ASIDE)
    if later.due > ms + LAST_CALL and due > later.due and not (session.unfinished and later.dispatch == session.owner) then
      later.due, last = due, later
      store_aside(later, queue)
      reply[#reply + 1] = hint_of(later, BLOCKED, true)
    end
  end
  if item.kind == 'resume' and item.position > (session.hurry or '') then
    session.hurry = item.position
    redis.call('HSET', KEYS[1], 'hurry', item.position)
    if rank == BLOCKED then reply[#reply + 1] = next_aside(session, queue) end
  end
  return reply
end


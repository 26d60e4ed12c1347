-- The users whose requests a session has had. Each of them also has a list of sessions: see `list_session.lua`.
--   :users   for each user's digest, "position listed": their first request, and when their list last got this session

local USERS = keys.session .. ':users'

local function read_users()
  local users = {}
  for user, stored in pairs(try_to_read_hash(USERS)) do
    local position, listed = string.match(stored, '(%S*) (%d+)')
    users[user] = {position = position or '', listed = tonumber(listed) or 0}
  end
  return users
end

local function keep_users(milliseconds)
  if redis.call('EXISTS', USERS) == 1 then keep_at_least(USERS, math.max(milliseconds, KEPT_MS)) end
end

-- `is_listed` says that the user's list is getting the session now.
local function note_user(user, position, is_listed)
  if failed(redis.pcall('HLEN', USERS)) then redis.call('DEL', USERS) end
  local first, listed = string.match(redis.call('HGET', USERS, user) or '', '(%S+) (%d+)')
  first = first and first < position and first or position
  redis.call('HSET', USERS, user, first .. ' ' .. (is_listed and digits(now_ms) or listed or 0))
  keep_users(0)
end

-- A list keeps a session for twice KEPT_MS, so these users' lists are to get it again while it is still in use.
local function users_due(but)
  local due = {}
  for user, entry in pairs(read_users()) do
    if user ~= but and entry.listed < now_ms - KEPT_MS / 2 then due[#due + 1] = user end
  end
  table.sort(due)
  return due
end

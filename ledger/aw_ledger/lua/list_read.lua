-- Labels that match, each with its score unless it has its own time; the last one looked at; whether none follows.
-- `session`, `agent` and the tenants that follow them are text that a label must have.
local key, after, after_run, count, most, session, agent = KEYS[1], unpack(ARGV, 1, 6)
local find, wanted = string.find, 2 * count

local first = redis.call('ZCOUNT', key, '(' .. after, '+inf')
local ties = first
for place, label in ipairs(redis.call('ZRANGE', key, after, after, 'BYSCORE', 'REV')) do
  if find(label, after_run .. ' ', 1, true) == 1 then first = ties + place end
end

local function matches(label)
  if session ~= '' and not find(label, session, 1, true) then return false end
  if agent ~= '' and not find(label, agent, 1, true) and find(label, '/', 1, true) then return false end
  for i = 7, #ARGV do
    if find(label, ARGV[i], 1, true) then return true end
  end
  return #ARGV < 7
end

local labels, found, seen = redis.call('ZRANGE', key, first, first + most - 1, 'REV'), {}, 0
while seen < #labels and #found < wanted do
  seen = seen + 1
  local label = labels[seen]
  if matches(label) then
    local timed = string.sub(label, -4, -4) == '.' and string.sub(label, -1) ~= '/'
    found[#found + 1] = label
    found[#found + 1] = timed and '' or redis.call('ZSCORE', key, label)
  end
end
local last = labels[seen]
return {found, last and redis.call('ZSCORE', key, last) or '', last or '', seen == #labels and seen < tonumber(most) and 1 or 0}

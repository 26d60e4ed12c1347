-- The owner's hash has `forgotten`, as a session's does. The facts' hash maps each to "number position".
local owner_key, facts_key = unpack(KEYS)
-- After `fact`, which is empty if none is to be saved, come the facts to drop.
local action, position, fact = unpack(ARGV, 1, 3)

local facts, flat = {}, redis.call('HGETALL', facts_key)
for i = 1, #flat, 2 do
  local number, saved = string.match(flat[i + 1], '(%d+) (%S*)')
  facts[#facts + 1] = {text = flat[i], number = tonumber(number) or 0, position = saved or ''}
end
table.sort(facts, function(a, b) return a.number > b.number end)
local forgotten, erased = unpack(redis.call('HMGET', owner_key, 'forgotten', 'erased'))
forgotten = forgotten or ''

if action == 'erase' then
  allow_when_full()
  erased = forgotten == position and erased == '1'
  for _, each in ipairs(facts) do
    if each.position < position then erased = redis.call('HDEL', facts_key, each.text) > 0 end
  end
  if position >= forgotten then redis.call('HSET', owner_key, 'forgotten', position, 'erased', erased and 1 or 0) end
  redis.call('PEXPIRE', owner_key, FORGET_SECONDS * 1000)
  return erased and 1 or 0
end

local function save()
  local number = string.format('%d', facts[1] and facts[1].number + 1 or 1)
  for _, each in ipairs(facts) do
    if each.text == fact and each.position > position then position = each.position end
  end
  redis.call('HSET', facts_key, fact, number .. ' ' .. position)
end

if action == 'change' and position >= forgotten then
  if fact ~= '' then save() end
  for i = 4, #ARGV do
    if ARGV[i] ~= fact then redis.call('HDEL', facts_key, ARGV[i]) end
  end
  if redis.call('HLEN', facts_key) > MAX_FACTS then redis.call('HDEL', facts_key, facts[#facts].text) end
end
redis.call('PEXPIRE', facts_key, FACTS_SECONDS * 1000)

local found = {}
for i, each in ipairs(action == 'read' and facts or {}) do found[i] = {each.text, each.position} end
return found

-- An owner's facts are a hash from each fact's text to "number position": how new it is, and which request saved it.
-- The owner's own hash has `forgotten` and `erased`, as a session's does.
-- The field '' is no fact. It says that the facts are in step, which is to include the record's, and has the
-- time of their last change, in microseconds.

local function note_change()
  local last = tonumber(redis.call('HGET', keys.facts, ''))
  if last then redis.call('HSET', keys.facts, '', digits(math.max(now, last + 1))) end
end

local function facts_newest_first()
  local facts = {}
  for text, stored in pairs(read_hash(keys.facts)) do
    local number, position = string.match(stored, '(%d+) (%S*)')
    if text ~= '' then facts[#facts + 1] = {text = text, number = tonumber(number) or 0, position = position or ''} end
  end
  table.sort(facts, function(a, b) return a.number > b.number end)
  return facts
end

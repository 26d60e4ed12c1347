-- An owner's facts are a hash from each fact's text to "number position": how new it is, and which request saved it.
-- The owner's own hash has `forgotten` and `erased`, as a session's does.

local function facts_newest_first()
  local facts = {}
  for text, stored in pairs(read_hash(keys.facts)) do
    local number, position = string.match(stored, '(%d+) (%S*)')
    facts[#facts + 1] = {text = text, number = tonumber(number) or 0, position = position or ''}
  end
  table.sort(facts, function(a, b) return a.number > b.number end)
  return facts
end

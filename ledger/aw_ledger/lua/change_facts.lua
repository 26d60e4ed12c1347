-- See `Notebook.change_facts`.
-- uses: facts

local facts = facts_newest_first()

local function save(text)
  local position = args.position
  for _, fact in ipairs(facts) do
    if fact.text == text and fact.position > position then position = fact.position end
  end
  redis.call('HSET', keys.facts, text, digits(facts[1] and facts[1].number + 1 or 1) .. ' ' .. position)
end

if args.position >= (redis.call('HGET', keys.owner, 'forgotten') or '') then
  if args.save then save(args.save) end
  for _, text in ipairs(args.drop) do
    if text ~= args.save and text ~= '' then redis.call('HDEL', keys.facts, text) end
  end
  local count = redis.call('HLEN', keys.facts) - (redis.call('HGET', keys.facts, '') and 1 or 0)
  if count > MAX_FACTS then redis.call('HDEL', keys.facts, facts[#facts].text) end
  note_change()
end
expire(keys.facts, FACTS_MS)
return {}

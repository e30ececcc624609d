-- The third part of the script: it runs the steps, and writes what they have changed.

local cap, reportedKeys, otherKey = read('<dI4I4c0')
input, position = ARGV[2], 1
while position <= #input do
  position = position + 1
  steps[input:byte(position - 1)]()
end

-- The head of a flight says when it was charged, and which requests are open.
local head = {pack('<ddd', serial, wall, running)}
for i, t in ipairs(tables) do head[i + 1] = pack('<ddI4', t.expires, t.fades, t.window) end
head = table.concat(head) .. table.concat(verdicts)

-- A flight is written before its charges and deleted after their release. So if
-- the script fails half-way, no place in a concurrent limit is held for ever.
local newOwner = false
if admitted then
  local id = integer(seq)
  newOwner = call('ZADD', OWNERS, integer(serial), owners[1]) == 1
  call('HSET', owners[1], 'head:' .. id, head, 'body:' .. id, ARGV[3])
end
for _, t in ipairs(tables) do save(t) end
for _, f in pairs(flights) do
  if f.changed and f.head then
    call('HSET', f.owner, 'head:' .. f.id, f.head)
  elseif f.changed then
    call('HDEL', f.owner, 'head:' .. f.id, 'body:' .. f.id)
  end
end
for i, owner in ipairs(owners) do
  if not (i == 1 and admitted) then
    if call('EXISTS', owner) == 0 then call('ZREM', OWNERS, owner) elseif i == 1 then call('ZADD', OWNERS, integer(serial), owner) end
  end
end
if newOwner or tidy then
  expire(OWNERS)
  expire(owners[1])
end

if #history > 0 then
  local fields = {}
  for i, old in ipairs(bulk('HMGET', HISTORY, history)) do push(fields, history[i], added(old, unpack_('<I4i4', history[history[i]]))) end
  if bulk('HSET', HISTORY, fields) ~= 0 then expire(HISTORY) end
end

-- A key's total for a day is its amount, and then the key in plain text.
for index, day in pairs(days) do
  local hash, fields, size, other = KEYS[index], {}, nil, nil
  for i, old in ipairs(bulk('HMGET', hash, day.keys)) do
    local key = day.keys[i]
    local low, high, revealed = unpack(day.totals[key])
    if not old then size = (size or call('HLEN', hash)) + 1 end
    if key == otherKey or not old and size > reportedKeys then
      other = added(other or call('HGET', hash, otherKey), low, high)
    else
      push(fields, key, added(old, low, high) .. revealed)
    end
  end
  if other then push(fields, otherKey, other) end
  bulk('HSET', hash, fields)
  if size and call('ZADD', DAYS, day.date, hash) == 1 then
    expire(hash)
    expire(DAYS)
  end
end

-- One message deletes at most SWEEP of each kind, and says if there is more.
local SWEEP, more = 1000, false
if tidy then
  local function upTo(index, score)
    local keys = call('ZRANGE', index, '-inf', integer(score), 'BYSCORE', 'LIMIT', 0, SWEEP)
    more = more or #keys == SWEEP
    return keys
  end
  for _, t in ipairs(tables) do delete(t, upTo(t.fading, running)) end
  local ended = upTo(MEMO_ENDS, tidy.now)
  bulk('HDEL', MEMOS, ended)
  bulk('ZREM', MEMO_ENDS, ended)
end

-- A chunk of the journal has the id <serial>-<number of entries>. Past the cap, a
-- little more than is due is dropped, so that most messages drop nothing.
if next(chunks) or next(keep) or tidy then
  local CHARGES, REFUNDS, ACTIONS = 1, 2, 3
  local counts = {unpack_('<ddd', state.entries or pack('<ddd', 0, 0, 0))}
  for shelf, chunk in pairs(chunks) do
    call('XADD', SHELVES[shelf], string.format('%.0f-%d', serial, chunk.count), 'at', integer(wall), 'entries', table.concat(chunk))
    if counts[shelf] == 0 then expire(SHELVES[shelf]) end
    counts[shelf] = counts[shelf] + chunk.count
  end
  local function trim(shelf, most)
    for _ = 1, SWEEP do
      if counts[shelf] == 0 or counts[shelf] <= most and not tidy then return end
      local oldest = call('XRANGE', SHELVES[shelf], '-', '+', 'COUNT', 1)[1]
      if not oldest then
        counts[shelf] = 0
      elseif counts[shelf] > most or tonumber(oldest[2][2]) < tidy.horizon then
        call('XDEL', SHELVES[shelf], oldest[1])
        counts[shelf] = counts[shelf] - oldest[1]:match('%d+$')
      else
        return expire(SHELVES[shelf])
      end
    end
    more = true
  end
  local target = cap - cap / 1000
  local over = counts[CHARGES] + counts[REFUNDS] > cap
  trim(REFUNDS, keep[REFUNDS] or over and target - counts[CHARGES] or cap)
  trim(CHARGES, keep[CHARGES] or over and target or cap)
  trim(ACTIONS, counts[ACTIONS] > cap and target or cap)
  set('entries', pack('<ddd', counts[1], counts[2], counts[3]))
end

set('time', clock)
do
  local fields = {}
  for field in pairs(changed) do
    if state[field] then push(fields, field, state[field]) else call('HDEL', STATE, field) end
  end
  call('HSET', STATE, unpack(fields))
end
local outcome = pack('<I4c0', #head, head) .. table.concat(results)
call('SET', LAST, pack('<d', seq) .. outcome, 'EX', LAST_SECONDS)
return reply(created and 'created' or more and 'more' or 'done', outcome, previous)

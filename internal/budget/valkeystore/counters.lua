-- The first part of the script: its input, its clock and its counters. Until the
-- second part it writes nothing. message.go writes the input and reads the reply.

local STATE, LAST, OWNERS, HISTORY, DAYS, MEMOS, MEMO_ENDS = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5], KEYS[6], KEYS[7]
local SHELVES = {KEYS[8], KEYS[9], KEYS[10]}
local SECOND, NEVER = 1e6, 8e15
local call, pack, unpack_ = redis.call, struct.pack, struct.unpack

-- Some servers would write a round number with an exponent.
local function integer(n) return string.format('%.0f', n) end

-- bulk runs a command with any number of arguments, of which unpack takes only so many.
local function bulk(command, key, list)
  if #list > 0 and #list <= 1000 then return call(command, key, unpack(list)) end
  local results = {}
  for from = 1, #list, 1000 do
    local result = call(command, key, unpack(list, from, math.min(from + 999, #list)))
    if type(result) == 'table' then
      for i = 1, #result do results[from + i - 1] = result[i] end
    end
  end
  return results
end

-- Steps that run for each key unpack the input themselves, which is faster than read.
local input, position = ARGV[1], 1
local function advance(...)
  position = select(-1, ...)
  return ...
end
local function read(format) return advance(unpack_(format, input, position)) end

-- Lua's numbers lose integers above 2^53, so an amount is a low and a high half.
-- Their weighted sum may be rounded, but its sign is always right.
local HALF, TOP = 2^32, 2^31 - 1
local function sign(low, high) return high * HALF + low end

-- plus stops at zero and at budget.Saturated.
local function plus(low, high, addLow, addHigh)
  if high == TOP and low >= HALF - 2 then return HALF - 2, TOP end
  local sum = low + addLow
  low = sum % HALF
  high = high + addHigh + (sum - low) / HALF
  if high < 0 then return 0, 0 end
  if high > TOP or high == TOP and low > HALF - 2 then return HALF - 2, TOP end
  return low, high
end

local seq, mayCreate, full, givenTime, seenWall, seenRunning, least, most, keepFor = read('<dBBdddddd')
local function expire(key, more) call('PEXPIRE', key, integer(keepFor + (more or 0))) end

-- Fields of the state hash, and those that this message changes.
local state, changed = {}, {}
do
  local fields = call('HGETALL', STATE)
  for i = 1, #fields, 2 do state[fields[i]] = fields[i + 1] end
end
local created = not state.clock
if created and mayCreate == 0 then return {'empty'} end
local function set(field, value)
  if state[field] ~= value then state[field], changed[field] = value, true end
end

-- Format 1 kept its clock in the field "clock". Its script cannot unpack what we
-- put there, and so fails before it has written anything.
local upgrading = not created and not state.time
if upgrading then
  set('time', state.clock)
  for field in pairs(state) do
    if field:find('^table:') then set(field, 'mixed') end -- so that it is carried over, which indexes it
    if field:find('^refused:') then set(field, nil) end
  end
  if state.entries then set('entries', state.entries .. pack('<d', 0)) end
end
set('clock', 'format 2')

-- The serial orders messages. The running time moves by the wall clock, but no less
-- than has certainly passed and no more than the gateway's own clock allows.
local CLOCK = '<ddddddddd'
local time = call('TIME')
time = time[1] * SECOND + time[2]
local wall = givenTime > 0 and givenTime or time
local serial, lastWall, running, behind, setBackAt, suspectFrom, suspectTo, suspectAfter, suspectShift =
  unpack_(CLOCK, state.time or pack(CLOCK, 0, wall, 0, 0, 0, 0, 0, 0, 0))
if upgrading then set('upgraded', integer(serial)) end
serial = math.max(serial + 1, time)
do
  local passed = math.max(0, math.min(wall - lastWall, most - running))
  if lastWall == seenWall and running == seenRunning then passed = math.max(passed, least - running) end
  running = running + passed
  local step = wall - lastWall - passed
  if step < -SECOND then
    if behind == 0 then suspectTo, suspectFrom = 0, serial end
    behind, setBackAt = behind - step, serial
  elseif step > SECOND and behind > 0 and seenWall > 0 then
    -- What was dated while the clock ran behind now counts until it fades.
    behind = math.max(0, behind - step)
    if behind <= SECOND then behind = 0 end
    suspectTo, suspectAfter, suspectShift = serial, wall - step, wall - running
  end
end
local clock = pack(CLOCK, serial, wall, running, behind, setBackAt, suspectFrom, suspectTo, suspectAfter, suspectShift)

-- Go dates each table's charges for the time that it expects. A rolling window's
-- spans repeat; for another span of the calendar, Go must be asked again.
local tables, stale = {}, false
for i = 1, read('<I4') do
  local key, field, amountsField, window, from, to, expires, length, life = read('<I4I4c0I4c0I4ddddd')
  if length > 0 then
    expires = expires + math.floor((wall - from) / (to - from)) * (to - from)
  elseif life > 0 and (wall < from or wall >= to) then
    stale = true
  end
  tables[i] = {
    counters = KEYS[key], live = KEYS[key + 1], fading = KEYS[key + 2], order = KEYS[key + 3], amounts = KEYS[key + 4],
    field = field, amountsField = amountsField, window = window, expires = expires, fades = running + life, grantExpires = length > 0 and wall + length or expires,
    loaded = {}, loadedKeys = {},
  }
end

-- A counter is its key in plain text, and then its slots. A slot is named by the
-- expiry that it was first given, and by the serial of the message that made it.
local SLOT, SLOT_SIZE = '<dddddI4I4i4I4i4', 60

-- extent returns when the last of a counter's own slots expires, and when the last fades.
local function extent(c)
  local expires, fades, slots = 0, 0, c.slots
  for i = 1, #slots do
    local s = slots[i]
    if not s.lent then
      if s.expires > expires then expires = s.expires end
      if s.fades > fades then fades = s.fades end
    end
  end
  return expires, fades
end

-- touch notes that slots from the i-th on are no longer as they are stored.
local function touch(c, i)
  if i <= c.intact then c.intact = i - 1 end
  c.dirty, c.low = true, false
end

local function remove(c, i)
  table.remove(c.slots, i)
  touch(c, i)
end

local function decode(c, stored)
  c.stored = stored
  c.storedRevealed, c.start = unpack_('<I4c0', stored)
  c.intact = (#c.stored + 1 - c.start) / SLOT_SIZE
  for i = 1, c.intact do
    local born, name, expires, fades, member, window, low, high, heldLow, heldHigh = unpack_(SLOT, c.stored, c.start + (i - 1) * SLOT_SIZE)
    c.slots[i] = {born = born, name = name, expires = expires, fades = fades, member = member, window = window,
      low = low, high = high, heldLow = heldLow, heldHigh = heldHigh}
  end
  c.expires, c.fades = extent(c)
  for i = #c.slots, 1, -1 do
    local s = c.slots[i]
    if s.fades <= running then
      remove(c, i)
    elseif s.born >= suspectFrom and s.born < suspectTo and s.expires > suspectAfter and s.expires < math.min(NEVER, s.fades + suspectShift) then
      s.expires = s.fades + suspectShift
      touch(c, i)
    end
  end
end

local function encode(c)
  if not c.dirty then return c.stored or '' end
  if #c.slots == 0 then return '' end
  local parts = {pack('<I4c0', #c.revealed, c.revealed), c.intact > 0 and c.stored:sub(c.start, c.start + c.intact * SLOT_SIZE - 1) or '', ''}
  for i = c.intact + 1, #c.slots do
    local s = c.slots[i]
    parts[2 + i - c.intact] = pack(SLOT, s.born, s.name, s.expires, s.fades, s.member, s.window, s.low, s.high, s.heldLow, s.heldHigh)
  end
  return table.concat(parts)
end

local function delete(t, keys)
  if #keys == 0 then return end
  bulk('HDEL', t.counters, keys)
  for _, index in ipairs({t.live, t.fading, t.order}) do bulk('ZREM', index, keys) end
end

local function push(list, a, b)
  local n = #list
  list[n + 1], list[n + 2] = a, b
end

-- save writes the counters of a table that have changed.
local function save(t)
  local gone, values, live, fading, order = {}, {}, {}, {}, {}
  for _, c in ipairs(t.loaded) do
    -- Only a charge can say that a key is no longer to be revealed.
    if c.revealed == '' and not c.claimed then c.revealed = c.storedRevealed or '' end
    c.value = encode(c)
    local value = c.value
    if c.lent then
      for i = #c.slots, 1, -1 do
        if c.slots[i].lent then remove(c, i) end
      end
      value = encode(c)
    end
    if c.dirty and value == '' then
      gone[#gone + 1] = c.key
    elseif c.dirty then
      push(values, c.key, value)
      local expires, fades = extent(c)
      if expires ~= c.expires then push(live, integer(expires), c.key) end
      if fades ~= c.fades then push(fading, integer(fades), c.key) end
      if c.fades == 0 then push(order, '0', c.key) end
    end
  end
  delete(t, gone)
  if #values == 0 then return end
  bulk('HSET', t.counters, values)
  if #live > 0 then bulk('ZADD', t.live, live) end
  if #fading == 0 then return end
  bulk('ZADD', t.fading, fading)
  bulk('ZADD', t.order, order)
  local fades = tonumber(call('ZRANGE', t.fading, -1, -1, 'WITHSCORES')[2])
  for _, key in ipairs({t.counters, t.live, t.fading, t.order}) do
    if fades >= NEVER then call('PERSIST', key) else expire(key, (fades - running) / 1000) end
  end
end

local counters = {}
for i = 1, read('<I4') do
  local t, overflow, key, revealed
  t, overflow, key, revealed, position = unpack_('<I4BI4c0I4c0', input, position)
  t = tables[t]
  -- Each field that most counters get is named here, so that the table need not grow.
  local c = {table = t, key = key, revealed = revealed, slots = {}, intact = 0, expires = 0, fades = 0,
    stored = false, start = 0, dirty = false, low = false, high = 0, claimed = false, taking = false}
  counters[i], t.loaded[#t.loaded + 1], t.loadedKeys[#t.loadedKeys + 1] = c, c, key
  if overflow == 1 then t.overflow = c end
end
for _, t in ipairs(tables) do
  for i, stored in ipairs(bulk('HMGET', t.counters, t.loadedKeys)) do
    if stored then decode(t.loaded[i], stored) end
  end
  if state[t.amountsField] then
    for i, amount in ipairs(bulk('HMGET', t.amounts, t.loadedKeys)) do t.loaded[i].set = amount end
  end
end

-- net returns the use that counts, less the grants.
local function net(c)
  if not c.low then
    c.low, c.high = 0, 0
    for i = 1, #c.slots do
      local s = c.slots[i]
      if wall < s.expires then c.low, c.high = c.low + s.low, c.high + s.high end
    end
  end
  return c.low, c.high
end

-- find returns the slot that took the charges with that name at that serial.
local function find(c, name, madeAt)
  for i = #c.slots, 1, -1 do
    local s = c.slots[i]
    if s.name == name and s.born <= madeAt and s.member == 0 and s.high >= 0 then return s, i end
  end
end

local function append(c, like, member, low, high)
  local s = {born = serial, name = like.name or like.expires, expires = like.expires, fades = like.fades, member = member,
    window = like.window, low = low, high = high, heldLow = 0, heldHigh = 0}
  c.slots[#c.slots + 1] = s
  touch(c, #c.slots)
  -- The state lists the tables, each with the window of its slots if they have just one.
  local t, window = c.table, tostring(like.window)
  set(t.field, (state[t.field] or window) == window and window or 'mixed')
  return s
end

-- book adds use that is dated like another slot, or like a table's charges.
local function book(c, like, low, high)
  local s, i = find(c, like.name or like.expires, serial)
  -- A slot from before the clock was set could end sooner than this use must.
  if not s or s.expires ~= like.expires or s.born < setBackAt or s.fades < math.min(like.fades, running + like.expires - wall) then
    return append(c, like, 0, low, high)
  end
  s.low, s.high = plus(s.low, s.high, low, high)
  touch(c, i)
  return s
end

local function isLive(c) return c.claimed or not c.dirty and c.expires > wall or extent(c) > wall end

local function isUse(s) return wall < s.expires and s.high >= 0 end

-- lend gives a new counter the use of the overflow counter, as budget.Inherit does.
-- The reply shows those slots, but they are saved only if the counter is claimed.
local INHERITED, CLEARED = 2, 4
local function lend(c)
  if c.lent then return end
  for _, s in ipairs(c.table.overflow.slots) do
    if isUse(s) then
      local like = {expires = s.expires, fades = s.fades, window = s.window}
      append(c, like, s.member == 0 and INHERITED or s.member, s.low, s.high).lent, c.lent = true, true
    end
  end
end

-- counterFor returns the counter of a charge, or the overflow counter if there is no place for that.
local function counterFor(charge)
  local c, t = charge.counter, charge.table
  if charge.maxKeys == 0 or c.set or isLive(c) then return c end
  if not t.keys then
    t.keys = call('ZCOUNT', t.live, integer(wall + 1), '+inf')
    for _, other in ipairs(t.loaded) do
      if other.expires > wall then t.keys = t.keys - 1 end
      if other ~= t.overflow and isLive(other) then t.keys = t.keys + 1 end
    end
  end
  if t.keys >= charge.maxKeys then return t.overflow end
  lend(c)
  return c
end

-- claim makes a counter live, because a charge is about to be booked in it.
local function claim(c)
  if c.claimed then return end
  local t = c.table
  if t.keys and c ~= t.overflow and not isLive(c) then t.keys = t.keys + 1 end
  if c.lent then
    for _, s in ipairs(c.slots) do s.lent = nil end
    c.lent = nil
  end
  c.claimed = true
end

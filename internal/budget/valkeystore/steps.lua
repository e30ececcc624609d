-- The second part of the script: the steps that a message can hold.

local function reply(status, outcome, previous)
  local out, amounts = {status, clock, outcome, state.paused or '', previous, ''}, {}
  for i, c in ipairs(counters) do
    out[6 + i] = c.value or encode(c)
    if c.set then amounts[#amounts + 1] = pack('<I4', i) .. c.set end
  end
  out[6] = table.concat(amounts)
  return out
end

local previous = 0
do
  local last = call('GET', LAST)
  if last then
    local at
    previous, at = unpack_('<d', last)
    if previous >= seq then return reply('repeated', last:sub(at), previous) end
  end
end
if stale then return {'stale', clock} end
-- Scripts do not roll back, so one that fails from here on must not run again.
local LAST_SECONDS = '2592000'
call('SET', LAST, pack('<d', seq), 'EX', LAST_SECONDS)

-- What the steps leave for the third part to write.
local steps, verdicts, results, admitted = {}, {}, {}, false
local history, days, chunks, flights = {}, {}, {}, {}
local tidy, keep = nil, {}

local function result(text) results[#results + 1] = pack('<I4c0', #text, text) end

local function added(packed, low, high)
  local oldLow, oldHigh = 0, 0
  if packed then oldLow, oldHigh = unpack_('<I4i4', packed) end
  return pack('<I4i4', plus(oldLow, oldHigh, low, high))
end

-- An owner is a gateway's hash of flights. The first is the sender's.
local owners = {}
for i = 1, read('<I4') do owners[i] = KEYS[read('<I4')] end

-- readFlight returns a flight, whose head is false if it has been settled.
local function readFlight()
  local owner, id = read('<I4I4c0')
  local name = id .. owners[owner]
  flights[name] = flights[name] or {owner = owners[owner], id = id, head = call('HGET', owners[owner], 'head:' .. id)}
  return flights[name]
end

-- close: the steps that follow settle some requests of a flight, and are skipped
-- if another gateway has settled them first.
steps[1] = function()
  local flight = readFlight()
  local old, new, skip = read('<I4c0I4c0I4')
  if flight.head == old then
    flight.head, flight.changed = new ~= '' and new, true
  else
    position = position + skip
  end
end

local function release(c, name, madeAt, low, high, heldLow, heldHigh)
  local s, i = find(c, name, madeAt)
  if not s then return end
  s.low, s.high = plus(s.low, s.high, -low, -high)
  s.heldLow, s.heldHigh = plus(s.heldLow, s.heldHigh, -heldLow, -heldHigh)
  if s.low + s.high == 0 then remove(c, i) else touch(c, i) end
end

-- release: take some use, and some of what is held, out of the slot of a charge.
-- A counter that is left with only inherited use gives up its place.
steps[2] = function()
  local c, name, madeAt, low, high, heldLow, heldHigh
  c, name, madeAt, low, high, heldLow, heldHigh, position = unpack_('<I4ddI4i4I4i4', input, position)
  c = counters[c]
  release(c, name, madeAt, low, high, heldLow, heldHigh)
  if low + high == 0 then return end
  for _, s in ipairs(c.slots) do
    if c.set or s.member ~= INHERITED and wall < s.expires then return end
  end
  for i = #c.slots, 1, -1 do
    if c.slots[i].member == INHERITED then remove(c, i) end
  end
end

local function readDates()
  local c, name, madeAt, fades, window = read('<I4dddI4')
  return find(counters[c], name, madeAt) or {expires = name, fades = fades, window = window}, counters[c]
end

-- excess: book more in the window of an earlier charge.
steps[3] = function()
  local like, c = readDates()
  book(c, like, read('<I4i4'))
end

-- A charge's test is one of these, or else that its counter has room.
local PASSES, FAILS = 1, 2
local function readCharge(into)
  local charge, t, c = into or {}, nil, nil
  t, c, charge.maxKeys, charge.test, charge.amountLow, charge.amountHigh, charge.low, charge.high, charge.member, position =
    unpack_('<I4I4dBI4i4I4i4d', input, position)
  charge.table, charge.counter, charge.costs = tables[t], counters[c], charge.low + charge.high > 0
  return charge
end

-- room returns what c has left for a charge, which may be below zero, and whether c has any amount at all.
local function room(charge, c)
  if charge.test == PASSES then return HALF - 1, TOP, true end
  local low, high = charge.amountLow, charge.amountHigh
  if c and c.set then low, high = unpack_('<I4i4', c.set) end
  if charge.test == FAILS or c.set and low + high == 0 then return 0, 0, false end
  if high == TOP then return low, high, true end
  local usedLow, usedHigh = net(c)
  return low - usedLow, high - usedHigh, low + high > 0
end

local function hasRoom(charge, c, low, high)
  local roomLow, roomHigh, open = room(charge, c)
  return sign(roomLow - (low + high > 0 and low or 1), roomHigh - high) >= 0, open
end

-- judge picks the charge's counter, and returns whether it fits and what Go must know.
local OVERFLOWED, KNOWN = 1, 2
local function judge(charge)
  local c = charge.counter and counterFor(charge)
  local flags = c == charge.counter and 0 or OVERFLOWED
  charge.target = c
  local fits, open = hasRoom(charge, c, charge.low, charge.high)
  if c and charge.member ~= 0 and (fits or open) then
    for _, s in ipairs(c.slots) do
      if s.member == charge.member and wall < s.expires then return true, flags + KNOWN end
    end
  end
  return fits, flags
end

-- move: book a charge in the window of an earlier one, if it fits.
steps[4] = function()
  local like = readDates()
  local charge = readCharge()
  local fits, flags = judge(charge)
  if fits and charge.costs then
    claim(charge.target)
    book(charge.target, like, charge.low, charge.high)
  end
  result(string.char(fits and 1 or 0, flags))
end

local function admit(charge, times)
  local c, t, low, high = charge.target, charge.table, plus(0, 0, times * charge.low, times * charge.high)
  if not c or not (charge.costs or charge.member ~= 0) then return end
  claim(c)
  if charge.member ~= 0 then
    for i = #c.slots, 1, -1 do
      local s = c.slots[i]
      if s.member == charge.member then
        if wall < s.expires then low, high = s.low, s.high end
        remove(c, i)
      end
    end
    append(c, t, charge.member, low, high)
  else
    local netLow, netHigh = net(c)
    local s = c.taking
    if s then
      s.low, s.high = plus(s.low, s.high, low, high)
    else
      s = book(c, t, low, high)
      c.taking = s
    end
    s.heldLow, s.heldHigh = plus(s.heldLow, s.heldHigh, low, high)
    c.low, c.high = netLow + low, netHigh + high
  end
end

-- requests: judge some requests that are alike, and charge each to all its
-- limits or to none. Each gets a byte, and then one for each of its charges.
local BYTES = {[0] = '\0', '\1', '\2', '\3'}
local ADMITTED, PAUSED, NO_MEMORY = BYTES[1], BYTES[2], BYTES[3]
local charges = {}
steps[5] = function()
  local left, reserving, count
  left, reserving, count, position = unpack_('<I4BI4', input, position)
  for i = 1, count do charges[i] = readCharge(charges[i]) end
  while left > 0 do
    -- If there is room for all that are left, they are charged as one.
    local at, all, times = #verdicts + 1, true, left
    verdicts[at] = BYTES[0]
    for i = 1, count do
      local charge = charges[i]
      local fits, flags = judge(charge)
      all, verdicts[at + i] = all and fits, BYTES[flags]
      if times > 1 and fits and (charge.member ~= 0 or not hasRoom(charge, charge.target, times * charge.low, times * charge.high)) then times = 1 end
    end
    if reserving == 1 and state.paused then
      verdicts[at] = PAUSED
    elseif reserving == 1 and all and full == 1 then
      verdicts[at] = NO_MEMORY
    elseif reserving == 1 and all then
      verdicts[at], admitted = ADMITTED, true
      for i = 1, count do admit(charges[i], times) end
    end
    if times > 1 then verdicts[#verdicts + 1] = table.concat(verdicts, '', at):rep(times - 1) end
    left = left - times
  end
end

-- journal: add entries to a shelf.
steps[6] = function()
  local shelf, count, entries = read('<BI4I4c0')
  local chunk = chunks[shelf] or {count = 0}
  chunks[shelf], chunk[#chunk + 1], chunk.count = chunk, entries, chunk.count + count
end

-- history: add to a field of the history, and perhaps to one of the state.
steps[7] = function()
  local field, total, low, high = read('<I4c0I4c0I4i4')
  if not history[field] then history[#history + 1] = field end
  history[field] = added(history[field], low, high)
  if total ~= '' then set(total, added(state[total], low, high)) end
end

-- state: set or delete a field of the state.
steps[8] = function()
  local field, value = read('<I4c0I4c0')
  set(field, value ~= '' and value or nil)
end

-- grant: add negative use. Grants that never end share a slot.
steps[9] = function()
  local c, low, high = read('<I4I4i4')
  c = counters[c]
  local t = c.table
  for i = #c.slots, 1, -1 do
    local s = c.slots[i]
    if s.high < 0 and s.name == NEVER and s.expires == NEVER and t.grantExpires == NEVER then
      low, high = plus(low, high, -s.low, -s.high)
      remove(c, i)
    end
  end
  append(c, {expires = t.grantExpires, fades = t.fades, window = t.window}, 0, -low % HALF, math.floor(-low / HALF) - high)
end

-- clear: remove all use, and keep the grants. budget.Cleared explains the slot that it may leave.
steps[10] = function()
  local c, mayShare = read('<I4B')
  c = counters[c]
  for i = #c.slots, 1, -1 do
    if c.slots[i].high >= 0 then remove(c, i) end
  end
  for _, s in ipairs(mayShare == 1 and c.table.overflow.slots or {}) do
    if isUse(s) then return append(c, c.table, CLEARED, 0, 0) end
  end
end

-- carry: give new dates to the slots of another window that counted at some moment.
-- It also puts the counter in every index.
steps[11] = function()
  local c, at, expires, fades = read('<I4ddd')
  c = counters[c]
  c.dirty, c.fades = true, 0
  for i, s in ipairs(c.slots) do
    if s.window ~= c.table.window and at < s.expires then
      s.window, s.expires, s.fades = c.table.window, expires, fades
      touch(c, i)
    end
  end
end

-- tidy: at the end, delete what has faded or is too old.
steps[12] = function()
  local now, horizon = read('<dd')
  tidy = {now = now, horizon = horizon}
end

-- adopt: replace the slots that came from another ledger.
steps[13] = function()
  local c, name, window, count = read('<I4dI4I4')
  c = counters[c]
  for i = #c.slots, 1, -1 do
    if c.slots[i].name == name then remove(c, i) end
  end
  for _ = 1, count do
    local expires, life, member, low, high = read('<dddI4i4')
    append(c, {name = name, expires = expires, fades = running + life, window = window}, member, low, high)
  end
end

-- total: add to what a key has spent on a day.
steps[14] = function()
  local hash, date, key, revealed, low, high
  hash, date, key, revealed, low, high, position = unpack_('<I4I4I4c0I4c0I4i4', input, position)
  local day = days[hash] or {date = date, keys = {}, totals = {}}
  local total = day.totals[key]
  if total then low, high = plus(total[1], total[2], low, high) else day.keys[#day.keys + 1] = key end
  days[hash], day.totals[key] = day, {low, high, revealed}
end

-- memo: replace a memo if it holds old, and otherwise skip some steps.
steps[15] = function()
  local name, old, new, life, skip = read('<I4c0I4c0I4c0dI4')
  local stored = call('HGET', MEMOS, name)
  local text = stored and wall < unpack_('<d', stored) and stored:sub(9) or ''
  result(text == old and '1' or '')
  if text ~= old then
    position = position + skip
  else
    if new == '' then call('HDEL', MEMOS, name) else call('HSET', MEMOS, name, pack('<d', life > 0 and wall + life or NEVER) .. new) end
    if new == '' or life == 0 then call('ZREM', MEMO_ENDS, name) else call('ZADD', MEMO_ENDS, integer(wall + life), name) end
  end
end

-- amount: set or delete a counter's own amount.
steps[16] = function()
  local c, amount = read('<I4I4c0')
  c = counters[c]
  c.set = amount ~= '' and amount
  if c.set then call('HSET', c.table.amounts, c.key, amount) else call('HDEL', c.table.amounts, c.key) end
  set(c.table.amountsField, call('EXISTS', c.table.amounts) == 1 and '1' or nil)
end

-- refused: note the last refusals of some keys. A hash that is full becomes the older one.
steps[17] = function()
  local newer, older, most, seconds, count = read('<I4I4I4I4I4')
  local fields = {}
  for _ = 1, count do push(fields, read('<I4c0I4c0')) end
  if call('HLEN', KEYS[newer]) >= most then call('RENAME', KEYS[newer], KEYS[older]) end
  bulk('HSET', KEYS[newer], fields)
  call('EXPIRE', KEYS[newer], seconds)
end

-- addPart books a part of an admitted charge now, notes it in the charge's flight,
-- and returns that note. label says which charge it is. See parts.go.
local function addPart(flight, label, charge, low, high)
  local c, t, madeAt = charge.counter, charge.table, serial
  if c and sign(low, high) > 0 then
    claim(c)
    local s = book(c, t, low, high)
    if flight.head then s.heldLow, s.heldHigh = plus(s.heldLow, s.heldHigh, low, high) end
    madeAt = s.born
  end
  local part = label .. pack('<dddI4I4i4', madeAt, t.expires, t.fades, t.window, low, high)
  if flight.head then flight.head, flight.changed = flight.head .. part, true end
  return part
end

-- grow: add as much to an admitted charge as there is room for.
steps[18] = function()
  local flight, label, charge = readFlight(), read('<I4c0'), readCharge()
  local low, high = room(charge, charge.counter)
  if sign(low - charge.low, high - charge.high) > 0 then low, high = charge.low, charge.high end
  result(addPart(flight, label, charge, plus(0, 0, low, high)))
end

-- renew: book admitted charges again now, if there is room for what has expired.
steps[19] = function()
  local flight, charges, fits = readFlight(), {}, true
  for i = 1, read('<I4') do
    local label, charge = read('<I4c0'), readCharge()
    local expired, low, high = false, 0, 0
    charges[i], charge.label, charge.parts = charge, label, {}
    for n = 1, read('<I4') do
      local name, madeAt, partLow, partHigh = read('<ddI4i4')
      charge.parts[n] = {name = name, madeAt = madeAt, low = partLow, high = partHigh}
      if wall >= (find(charge.counter, name, madeAt) or {expires = name}).expires then
        expired, low, high = true, low + partLow, high + partHigh
      end
    end
    fits = fits and (not expired or hasRoom(charge, charge.counter, low, high))
  end
  if not fits then return result('') end
  local parts = {}
  for i, charge in ipairs(charges) do
    local held = flight.head and 1 or 0 -- whoever settled the flight has released what it held
    for _, p in ipairs(charge.parts) do release(charge.counter, p.name, p.madeAt, p.low, p.high, held * p.low, held * p.high) end
    parts[i] = addPart(flight, charge.label, charge, charge.low, charge.high)
  end
  result(table.concat(parts))
end

-- inherit: start a counter that is not live with the use of the overflow counter.
steps[20] = function()
  local c = counters[read('<I4')]
  if not c.set and not isLive(c) then lend(c) end
  if c.lent then claim(c) end
end

-- shrink: at the end, drop the oldest entries of a shelf until it has no more than so many.
steps[21] = function()
  local shelf, count = read('<Bd')
  keep[shelf] = count
end


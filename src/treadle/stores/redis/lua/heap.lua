-- A binary heap of cursors, which merges sorted indexes by `priority`, any `rank`, and then `seq`.
--
-- export: heap_pop, heap_push, precedes

-- Says whether `a` comes before `b`. Each is a cursor or a job.
local function precedes(a, b)
  if a.priority ~= b.priority then return a.priority < b.priority end
  if a.rank ~= b.rank then return (a.rank or 0) < (b.rank or 0) end
  return a.seq < b.seq
end

-- Adds a cursor to the heap.
local function heap_push(heap, cursor)
  local at = #heap + 1
  while at > 1 do
    local parent = (at - at % 2) / 2
    if not precedes(cursor, heap[parent]) then break end
    heap[at], at = heap[parent], parent
  end
  heap[at] = cursor
end

-- Removes the first cursor from the heap, and returns it.
local function heap_pop(heap)
  local first, last = heap[1], table.remove(heap)
  local at, size = 1, #heap
  if size == 0 then return first end
  while at * 2 <= size do
    local child = at * 2
    if child < size and precedes(heap[child + 1], heap[child]) then child = child + 1 end
    if not precedes(heap[child], last) then break end
    heap[at], at = heap[child], child
  end
  heap[at] = last
  return first
end

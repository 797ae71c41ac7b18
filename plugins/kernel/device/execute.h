// The fused executor: one block runs the lanes of its segment, a step at a time, in turn.
//
// The words of links lie in host memory, where a load or a fence takes over a microsecond. So each
// operand has a thread that waits for it and another that publishes it, and a third warp watches
// for an abort. One step's fence then overlaps the next step's polling.
//
// A link with an annex has its slots there, in device memory, and the host only gets a copy of the
// stamps. An annex starts out as garbage, so the first lap goes through the host and clears it.
//
// A lent chunk stays in the application's buffer, and its slot only says where that is. In an annex
// the stamp marks it, so that other chunks cost no load. An aborted lender recalls it there too.
// Steps with such chunks take a path of their own, whose code would cost the others a tenth of a
// small call.
//
// A turn has two barriers. A lane's cursor and its ends' positions change only between them, and
// are read by other threads only outside them.

constexpr u32 kFirstPublisher = kWarp;
constexpr u32 kWatcher = 2 * kWarp;
// How often a block's last lane polls a link in one turn.
constexpr u32 kPollsAlone = 32;
// The time between a block's looks for an abort. A GPU serves loads of one host word one after
// another, so the blocks look seldom, and each at another moment.
constexpr u32 kWatchTicks = 1 << 20;
// The turns after which a wait counts as long.
constexpr u32 kLongWait = 64;
// The value of `Watch::stopped` with which a block outlasts its lanes, until the abort.
constexpr u64 kHeld = 2;
// Added to an annex's stamp of a lent chunk.
constexpr u64 kStampLent = kFlagReleased / 2;
// In place of a lent chunk's address, once its buffer may change.
constexpr u64 kRecalled = 1;
// Far longer than a consumer needs for a chunk that it has begun.
constexpr u32 kLastReadTicks = 1 << 22;
// What a publisher has to do besides: check that its chunk has not changed, or mark it as lent.
constexpr u32 kDutyGuard = 1;
constexpr u32 kDutyMarkLent = 2;

#define FIELD(address, Type, field) ((address) + __builtin_offsetof(Type, field))

struct Block {
  const u64* segment;
  Lane* lanes;
  End* ends;
  Watch* watches;
  u32 lane_count;
  u32 end_count;
  u32 watch_count;
  // When the watcher last looked.
  u32 watched;
  // Whether any step so far has lent a chunk.
  u32 has_lent;
};

// The step that the block is running. It lies in memory, since the reduction has no registers to
// spare for what the publishers need afterwards.
struct Turn {
  u64 addresses[2 * kMaxOperands];
  u64 tags[2 * kMaxOperands];
  u32 flags[2 * kMaxOperands];
  u32 ends[2 * kMaxOperands];
  u32 duties[2 * kMaxOperands];
};

DEVICE bool has_annex(const End& end) { return (end.flags & kEndHasAnnex) != 0; }

DEVICE bool is_in_annex(const End& end, u64 position) {
  return has_annex(end) && position >= kLinkSlots;
}

DEVICE u64 annex_of(const End& end) { return end.payload + kLinkSlots * u64(end.slot_bytes); }

DEVICE u64 slot_in(u64 slots, u64 position) { return slots + position % kLinkSlots * sizeof(Slot); }

DEVICE u64 slot_of(const End& end, u64 position) {
  return slot_in(is_in_annex(end, position) ? annex_of(end) : end.control, position);
}

DEVICE u64 slot_of(const End& end) { return slot_of(end, end.position); }

// Whether the communicator is aborted by now.
DEVICE bool look(Watch& watch) {
  if (load_flag(FIELD(watch.health, Health, abort)) == 0) return false;
  watch.stopped = 1;
  return true;
}

DEVICE void look_if_due(Block& block) {
  if (ticks() - block.watched < kWatchTicks) return;
#pragma unroll 1
  for (u32 index = 0; index < block.watch_count; index++) look(block.watches[index]);
  block.watched = ticks();
}

DEVICE const Operand& operand_of(const Step& step, u32 index) {
  return reinterpret_cast<const Operand*>(&step + 1)[index];
}

DEVICE u64 tag_of(const Step& step, u32 index) {
  return u64(step.signature) << 32 | u32(step.recipe.count) * element_bytes(step.recipe, index);
}

// The bits of a tag that say nothing, because its call has no known place.
DEVICE u64 open_bits(const End& end, u64 tag) {
  const u32 signature = u32(tag >> 32);
  if ((end.flags & kEndOpenPlaces) == 0 || (signature & 0x7fff) != 0x7fff) return 0;
  return u64(signature & 0xffff) << 32;
}

DEVICE bool tags_match(const End& end, u64 one, u64 other) {
  return ((one ^ other) & ~(open_bits(end, one) | open_bits(end, other))) == 0;
}

DEVICE void report_mismatch(Watch& watch, const End& end, u64 tag) {
  // An abort raises tags to release stream waits, which is no fault of the peer's.
  if (look(watch)) return;
  const bool holds = (end.flags & kEndHolds) != 0;
  watch.stopped = holds ? kHeld : 1;
  store_counter(FIELD(watch.health, Health, wrong_link), end.control);
  store_counter(FIELD(watch.health, Health, expected_tag), tag);
  // Publishes the details, and then the verdict.
  fence();
  store_flag(FIELD(watch.health, Health, mismatch), 1);
  fence();
  if (!holds) store_flag(FIELD(watch.health, Health, abort), 1);
}

// Whether the end's next slot can be used.
template <bool kLends>
DEVICE bool poll(const Lane& lane, Watch& watch, End& end, u64 tag, u32 polls) {
  if (end.position < end.limit) return true;
  const bool produces = end.produces;
  const u64 word = produces ? FIELD(end.control, LinkControl, freed) : slot_of(end);
  const u64 ahead = produces ? kLinkSlots : 0;
  const u64 position = end.position;
  Pair seen;
  // One loop serves both kinds of end, so that the threads of the warp poll together.
  do seen = poll_pair(word);
  while ((seen.first & ~kStampLent) + ahead <= position && --polls != 0);

  if ((seen.first & ~kStampLent) + ahead <= position) {
    if (lane.waits % kLongWait == kLongWait - 1) {
      store_counter(produces ? FIELD(end.control, LinkControl, producer_wants)
                             : FIELD(end.control, LinkControl, consumer_wants),
                    position + 1);
    }
    return false;
  }
  // Acquires the payload, or the consumer's last use of it.
  acquire_polled();
  if (seen.first >= kFlagReleased && look(watch)) return false;
  // Only a load that follows the stamp's is sure to see the new tag.
  if (!produces && seen.second != tag && !tags_match(end, seen.second, tag) &&
      !tags_match(end, load_acquire(FIELD(word, Slot, tag)), tag)) {
    report_mismatch(watch, end, tag);
    return false;
  }
  end.limit = produces ? seen.first + ahead : position + 1;
  if (kLends && !produces) {
    end.lent = !is_in_annex(end, position) || (seen.first & kStampLent) != 0;
  }
  return true;
}

// Finds a chunk that has arrived, if it is lent.
DEVICE bool borrow(Watch& watch, End& end, u64 tag, u64& address) {
  if (end.lent != 0) end.lent = load_acquire(FIELD(slot_of(end), Slot, lent));
  if (end.lent != 0) address = end.lent;
  if (end.lent == kRecalled) report_mismatch(watch, end, tag);
  return end.lent != kRecalled;
}

// Finds an operand's address, and says whether it is ready.
template <bool kLends>
DEVICE bool prepare(const Block& block, const Lane& lane, const Step& step, u32 index, u32 polls,
                    u64& address) {
  const Operand& operand = operand_of(step, index);
  address = operand.address + lane.round * operand.stride;
  if (operand.end == kNoLink) return true;
  End& end = block.ends[operand.end];
  Watch& watch = block.watches[lane.watch];
  const u64 tag = tag_of(step, index);
  const bool lent = kLends && (operand.flags & kOperandLent) != 0;
  if (!lent || !end.produces) {
    address = u32(tag) <= kInlineBytes ? FIELD(slot_of(end), Slot, tiny)
                                       : end.payload + end.position % kLinkSlots * end.slot_bytes;
  }
  if (!poll<kLends>(lane, watch, end, tag, polls)) return false;
  return !lent || end.produces || borrow(watch, end, tag, address);
}

// Takes the end's next slot, and describes it if it is to be filled. `lent` is zero for a chunk in
// the link.
DEVICE void claim(End& end, u64 tag, u64 lent) {
  if (end.produces) {
    if (lent != 0) {
      store_counter(FIELD(slot_of(end), Slot, lent), lent);
      end.lent = end.position + 1;
    }
    store_counter(FIELD(slot_of(end), Slot, tag), tag);
    const u64 lowest = tag & ~open_bits(end, tag);
    store_counter(FIELD(slot_of(end), Slot, complement), kFlagReleased - 1 - lowest);
    if (has_annex(end) && end.position < kLinkSlots) {
      store_counter(slot_in(annex_of(end), end.position), 0);
    }
  }
  end.position++;
}

// Hands over the slot last claimed, once the whole block has finished with it.
DEVICE void publish(const End& end, u32 duty) {
  const u64 count = end.position;
  // The block's loads from the slot have returned, so freeing it needs no fence.
  if (!end.produces) {
    store_counter(FIELD(end.control, LinkControl, freed), count);
    return store_counter(FIELD(end.control, LinkControl, consumed), count);
  }
  // Publishes the tag, and the payload that the block stored before the barrier.
  fence();
  const u64 slot = slot_of(end, count - 1), on_host = slot_in(end.control, count - 1);
  store_counter(slot, slot != on_host && duty == kDutyMarkLent ? count + kStampLent : count);
  if (slot != on_host) store_counter(on_host, count);
  store_counter(FIELD(end.control, LinkControl, posted), count);
}

DEVICE void advance(Lane& lane, const u64* segment, const Step& step) {
  lane.waits = 0;
  lane.step = step.next;
  if (step.next != 0) return;
  const Loop* loop = reinterpret_cast<const Loop*>(segment + lane.loop);
  if (++lane.round == loop->rounds) {
    lane.round = 0;
    lane.loop = loop->next;
    lane.finished = loop->next == 0;
    if (lane.finished) return;
    loop = reinterpret_cast<const Loop*>(segment + lane.loop);
  }
  lane.step = loop->first_step;
}

// A step has none if it only lends, or if its chunk has arrived where it belongs.
DEVICE bool has_work(const Recipe& recipe, const u64* addresses) {
  return recipe.destinations > u32(recipe.method == kCopy && addresses[0] == addresses[1]);
}

template <bool kLends>
DEVICE u32 duty_of(const End& end, u32 flags) {
  const bool lent = kLends && (flags & kOperandLent) != 0;
  if (lent && end.produces) return kDutyMarkLent;
  return (end.flags & kEndGuarded) != 0 || (lent && end.lent != 0 && has_annex(end)) ? kDutyGuard : 0;
}

// Whether the chunk last claimed has changed while it was read.
DEVICE bool is_poisoned(const End& end) {
  if ((end.flags & kEndGuarded) != 0) {
    return load_acquire(FIELD(end.control, LinkControl, intact)) == 0;
  }
  return load_acquire(FIELD(slot_of(end, end.position - 1), Slot, lent)) == kRecalled;
}

// Claims the step's slots and moves the lane on, unless a link is not ready.
template <bool kLends>
DEVICE bool begin_turn(Block& block, Lane& lane, const Step& step, u32 polls, Turn& turn) {
  const u32 first_loan = step.recipe.sources + step.recipe.destinations;
  const u32 operands = first_loan + (kLends ? step.recipe.loans : 0);
  u32 thread = thread_index();
  // Otherwise all that follows from it stays in registers throughout, and other values spill.
  forget(thread);

  bool held = false;
  if (thread < operands) {
    turn.flags[thread] = operand_of(step, thread).flags;
    held = !prepare<kLends>(block, lane, step, thread, polls, turn.addresses[thread]);
  } else if (thread == kWatcher) {
    look_if_due(block);
    held = block.watches[lane.watch].stopped;
  }
  if (barrier_or(held)) {
    if (thread == kWatcher) {
      lane.waits++;
      lane.finished = block.watches[lane.watch].stopped != 0;
      rest();
    }
    barrier();
    return false;
  }

  const u32 index = thread - kFirstPublisher;
  if (index < 2 * kMaxOperands) {
    const u32 end = index < operands ? operand_of(step, index).end : kNoLink;
    turn.ends[index] = end;
    if (end != kNoLink) {
      const u64 tag = turn.tags[index] = tag_of(step, index);
      claim(block.ends[end], tag, kLends && index >= first_loan ? turn.addresses[index] : 0);
      turn.duties[index] = duty_of<kLends>(block.ends[end], turn.flags[index]);
    }
  }
  if (thread == kWatcher) {
    if (kLends) block.has_lent |= step.recipe.loans;
    advance(lane, block.segment, step);
  }
  return true;
}

// Runs the lane's next step if its links are ready.
DEVICE void take_turn(Block& block, Lane& lane, u32 polls) {
  SHARED Turn turn;
  const Step& step = *reinterpret_cast<const Step*>(block.segment + lane.step);
  const bool lends = step.recipe.has_lent != 0;
  if (!(lends ? begin_turn<true>(block, lane, step, polls, turn)
              : begin_turn<false>(block, lane, step, polls, turn))) {
    return;
  }
  if (!lends || has_work(step.recipe, turn.addresses)) {
    reduce(step.recipe, turn.addresses, turn.flags, 0, 1);
  }

  u32 index = thread_index() - kFirstPublisher;
  forget(index);
  const u32 end = index < 2 * kMaxOperands ? turn.ends[index] : kNoLink;
  const u32 duty = end != kNoLink ? turn.duties[index] : 0;
  if (barrier_or(duty == kDutyGuard)) {
    // The block's loads of the payload have returned, so this one covers them all.
    const bool poisoned = duty == kDutyGuard && is_poisoned(block.ends[end]);
    if (poisoned) {
      report_mismatch(block.watches[block.ends[end].watch], block.ends[end], turn.tags[index]);
    }
    if (barrier_or(poisoned)) return;
  }
  if (end != kNoLink) publish(block.ends[end], duty);
}

// Reads where each link stands and whether each communicator may run, all at once. Plain loads see
// all that was stored before the launch, and an old `freed` only makes a producer poll.
DEVICE void start(End* ends, u32 end_count, Watch* watches, u32 watch_count) {
  // A warp has one kind of task at a time, so that the three kinds do not wait for each other.
  const u32 most = watch_count > end_count ? watch_count : end_count;
#pragma unroll 1
  for (u32 task = thread_index(); task < 3 * (most + kWarp); task += thread_count()) {
    const u32 kind = task / kWarp % 3;
    const u32 index = task / (3 * kWarp) * kWarp + task % kWarp;
    if (kind == 0 && index < watch_count) {
      Watch& watch = watches[index];
      watch.stopped = load<u32>(FIELD(watch.health, Health, abort)) != 0;
    } else if (kind != 0 && index < end_count) {
      End& end = ends[index];
      const u64 posted = FIELD(end.control, LinkControl, posted);
      const u64 freed = FIELD(end.control, LinkControl, freed);
      const u64 consumed = FIELD(end.control, LinkControl, consumed);
      if (kind == 1) end.position = load<u64>(end.produces ? posted : consumed);
      else if (end.produces) end.limit = load<u64>(freed) + kLinkSlots;
    }
  }
  barrier();
}

// The program may overwrite or free the buffer once the launch has ended.
DEVICE void recall(const End& end, u64 freed) {
#pragma unroll 1
  for (u64 position = freed; position < end.lent; position++) {
    store_counter(FIELD(slot_of(end, position), Slot, lent), kRecalled);
  }
  fence();
  for (const u32 start = ticks(); ticks() - start < kLastReadTicks;) rest();
}

// Keeps the stream from writing to a buffer while a consumer reads it. Inlined, it spills.
OUTLINED void await_loans(Block& block) {
  // The last chunk must be published before any thread waits for it.
  barrier();
#pragma unroll 1
  for (u32 index = thread_index(); index < block.end_count; index += thread_count()) {
    const End& end = block.ends[index];
    if (!end.produces || end.lent == 0) continue;
    for (u32 polls = 1;; polls++) {
      const u64 freed = load_acquire(FIELD(end.control, LinkControl, freed));
      if (freed >= end.lent) break;
      if (polls % kLongWait == 0 && look(block.watches[end.watch])) {
        if (has_annex(end)) recall(end, freed);
        break;
      }
      rest();
    }
  }
}

// Keeps the stream from running on with the output of a call that failed.
DEVICE void hold(Block& block) {
#pragma unroll 1
  for (u32 index = 0; index < block.watch_count; index++) {
    Watch& watch = block.watches[index];
    while (watch.stopped == kHeld && !look(watch)) rest();
  }
}

// Follows the forwardings of the memory that has moved. Returns false if some of it is gone.
DEVICE bool relocate(u64* segment, u32 movables, End* ends, u32 end_count) {
  bool is_gone = false;
#pragma unroll 1
  for (u32 index = thread_index(); index < end_count; index += thread_count()) {
    End& end = ends[index];
    const u64 forwarding = end.position;
    if (forwarding != 0 && load<u64>(forwarding) == end.limit) {
      end.control = load<u64>(FIELD(forwarding, Forwarding, address));
      end.payload = load<u64>(FIELD(forwarding, Forwarding, payload));
      is_gone |= end.control == 0;
    }
    end.limit = 0;
  }
  const MovableOperand* operands = reinterpret_cast<const MovableOperand*>(segment + movables + 1);
#pragma unroll 1
  for (u32 index = thread_index(); index < segment[movables]; index += thread_count()) {
    const MovableOperand& operand = operands[index];
    if (load<u64>(operand.forwarding) != operand.key) continue;
    const u64 address = load<u64>(FIELD(operand.forwarding, Forwarding, address));
    segment[operand.word] = address + operand.offset;
    is_gone |= address == 0;
  }
  return !barrier_or(is_gone);
}

// Fails each communicator of a block whose memory is gone.
DEVICE void report_gone(Block& block) {
  const End nowhere = {0, 0, 0, 0, 0, 0, 0, kEndHolds, 0};
#pragma unroll 1
  for (u32 index = 0; index < block.watch_count; index++) {
    report_mismatch(block.watches[index], nowhere, 0);
  }
}

DEVICE void execute(u64* segment) {
  // In registers it would crowd out a tile's.
  SHARED Block block;
  const Segment header = *reinterpret_cast<const Segment*>(segment);
  Lane* lanes = reinterpret_cast<Lane*>(segment + sizeof(Segment) / 8);
  End* ends = reinterpret_cast<End*>(lanes + header.lane_count);
  Watch* watches = reinterpret_cast<Watch*>(ends + header.end_count);
  if (thread_index() == kWatcher) {
    const u32 watched = ticks() - block_index() * (kWatchTicks / (2 * kMaxBlocks));
    block = {segment,          lanes,              ends,   watches, header.lane_count,
             header.end_count, header.watch_count, watched, 0};
  }
  u32 running = 0;
  if (header.movables == 0 || relocate(segment, header.movables, ends, header.end_count)) {
    start(ends, header.end_count, watches, header.watch_count);
    running = header.lane_count;
  } else if (thread_index() == kWatcher) {
    report_gone(block);
  }

  while (running != 0) {
    const u32 polls = running == 1 ? kPollsAlone : 1;
    running = 0;
#pragma unroll 1
    for (u32 index = 0; index < block.lane_count; index++) {
      if (block.lanes[index].finished) continue;
      take_turn(block, block.lanes[index], polls);
      running += !block.lanes[index].finished;
    }
  }
  if (block.has_lent != 0) await_loans(block);
  if (thread_index() == kWatcher) hold(block);
}

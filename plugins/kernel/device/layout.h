// The data that the kernels share with the host: src/layout.rs, which explains the fields, and the
// links of the plugin ABI. A test compares the layouts.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

constexpr u32 kMaxThreads = 512;
constexpr u32 kMaxBlocks = 32;
constexpr u32 kMaxOperands = 8;
constexpr u32 kSharedWords = 2048;
constexpr u32 kArgumentWords = 492;
constexpr u32 kReceiptBytes = 4 * kMaxBlocks;
constexpr u32 kSignature = 2;
constexpr u32 kLinkSlots = 4;
constexpr u32 kMailboxCommands = 4;
constexpr u32 kInlineBytes = 96;
constexpr u32 kNoLink = 0xffffffff;
constexpr u32 kEndGuarded = 2;
constexpr u32 kEndHasAnnex = 4;
constexpr u32 kEndOpenPlaces = 8;
constexpr u32 kEndHolds = 16;
constexpr u32 kOperandLent = 16;
constexpr u32 kOperandWeight = 256;
constexpr u64 kAverageHeadroom = 1ull << 32;
constexpr u8 kWeighted = 4;
constexpr u64 kFlagReleased = 1ull << 62;

enum DataType : u8 { kI8, kU8, kI32, kU32, kI64, kU64, kF16, kF32, kF64, kBf16, kF8E4M3, kF8E5M2 };
// Added to the type of an 8-bit float in the format FNUZ.
constexpr u32 kFnuz = 2;
enum Operator : u8 { kSum, kProduct, kMax, kMin };
enum Method : u8 { kCopy, kInteger32, kInteger64, kFloat32, kFloat64, kHalves, kBrainHalves };

struct Vector {
  u32 word[4];
};

struct Pair {
  u64 first;
  u64 second;
};

struct Recipe {
  u64 count;
  u64 scale;
  u64 scale_address;
  u32 divisor;
  u16 wide;
  u8 scaled;
  u8 data_type;
  u8 operation;
  u8 method;
  u8 element_bytes;
  u8 unit;
  u8 sources;
  u8 destinations;
  u8 loans;
  u8 has_lent;
};

struct ReduceArguments {
  Recipe recipe;
  u64 addresses[2 * kMaxOperands];
  u32 flags[kMaxOperands];
};

struct Changes {
  u64 shifts[2];
  u64 signature;
  u32 starts[kMaxBlocks + 4];
};

struct Patch {
  u32 word;
  u32 buffer;
};

struct ExecuteArguments {
  u64 staged;
  u64 workspace;
  u32 starts[kMaxBlocks + 4];
  union {
    u64 words[kArgumentWords];
    Changes changes;
  };
};

struct ServeArguments {
  u64 mailbox;
  u64 health;
  u64 ticket;
};

struct Segment {
  u32 lane_count;
  u32 end_count;
  u32 watch_count;
  u32 movables;
};

struct MovableOperand {
  u64 forwarding;
  u64 key;
  u64 word;
  u64 offset;
};

struct Forwarding {
  u64 key;
  u64 address;
  u64 payload;
};

struct Lane {
  u64 round;
  u32 loop;
  u32 step;
  u32 watch;
  u32 waits;
  u64 finished;
};

struct Watch {
  u64 health;
  u64 stopped;
};

struct End {
  u64 control;
  u64 payload;
  u64 position;
  u64 limit;
  u64 lent;
  u32 slot_bytes;
  u8 produces;
  u8 flags;
  u16 watch;
};

struct Loop {
  u64 rounds;
  u32 next;
  u32 first_step;
};

struct Step {
  Recipe recipe;
  u32 next;
  u32 signature;
};

struct Operand {
  u64 address;
  u64 stride;
  u32 end;
  u32 flags;
};

struct Slot {
  u64 stamp;
  u64 tag;
  u64 complement;
  u64 lent;
  u8 tiny[kInlineBytes];
};

struct LinkControl {
  Slot slots[kLinkSlots];
  u64 posted;
  u64 after_posted[15];
  u64 freed;
  u64 consumed;
  u64 after_consumed[14];
  u64 producer_wants;
  u64 consumer_wants;
  u64 intact;
  u64 after_intact[13];
};

struct Health {
  u32 abort;
  u32 mismatch;
  u64 wrong_link;
  u64 expected_tag;
};

struct Command {
  u64 destination;
  u64 source;
  u64 bytes;
};

struct Mailbox {
  u64 posted;
  Command commands[kMailboxCommands];
  u64 after_commands[3];
  u64 ticket;
  u64 started;
  u64 done;
};

"""The names that C++, its standard headers and a binding's own code have taken."""

import re

_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class
co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue
contract_assert decltype default delete do double dynamic_cast else enum explicit export extern false float
for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq
private protected public register reinterpret_cast requires return short signed sizeof static static_assert
static_cast struct switch template this thread_local throw true try typedef typeid typename typeof union
unsigned using virtual void volatile wchar_t while xor xor_eq
"""
# A member of one of these names would change what the types beside it mean.
_OURS = """
Float4E2M1x2 Float8E8M0 Inputs Int2x4 Int4x2 Ort Outputs OwnedTensor SparseTensor State StepInputs
StepOutputs Tensor UInt2x4 UInt4x2 std
"""
_MACROS = """
BUFSIZ CSIGNAL DELETE EOF ERROR FALSE IN INFINITY MAXFLOAT NAN NDEBUG NFDBITS NULL NZERO OPTIONAL OUT TRUE
WCONTINUED WEOF WEXITED WNOHANG WNOWAIT WSTOPPED WUNTRACED errno far i386 interface linux math_errhandling
near small stderr stdin stdout unix
"""
_ERROR_NUMBERS = """
2BIG ACCES ADDRINUSE ADDRNOTAVAIL ADV AFNOSUPPORT AGAIN ALREADY BAD[A-Z]+ BFONT BUSY CANCELED CHILD CHRNG
COMM CONN[A-Z]+ DEADLK DEADLOCK DESTADDRREQ DOM DOTDOT DQUOT EXIST FAULT FBIG HOST[A-Z]+ HWPOISON IDRM ILSEQ
INPROGRESS INTR INVAL IO IS[A-Z]+ KEY[A-Z]+ L[23][A-Z]+ LIB[A-Z]+ LNRNG LOOP MEDIUMTYPE MFILE MLINK MSGSIZE
MULTIHOP NAMETOOLONG NAVAIL NET[A-Z]+ NFILE NO[A-Z]+ NXIO OPNOTSUPP OVERFLOW OWNERDEAD PERM PFNOSUPPORT PIPE
PROTO[A-Z]* RANGE REMCHG REMOTE REMOTEIO RESTART RFKILL ROFS SHUTDOWN SOCKTNOSUPPORT SPIPE SRCH SRMNT STALE
STRPIPE TIME TIMEDOUT TOOMANYREFS TXTBSY UCLEAN UNATCH USERS WOULDBLOCK XDEV XFULL
"""
_MACRO_PREFIXES = """
ADJ ATOMIC CLOCKS? CLONE CLOSE_RANGE CPU DBL EXIT F FD FLT FP HUGE L LC LDBL M MATH MOD NL ORT ORTCHAR
PTHREAD RENAME SCHED SEEK STA STD(ERR|IN|OUT) SYS
"""
_MACRO = re.compile(
    rf"E({'|'.join(_ERROR_NUMBERS.split())})|SNAN\w*|({'|'.join(_MACRO_PREFIXES.split())})_\w*[^\W_]"
    r"|[A-Z0-9_]+_(MIN|MAX|WIDTH|BIT|ENDIAN|OK)|BYTE_ORDER|MAX_(CANON|INPUT|CUSTOM_OP_END_VER)|NO_EXCEPTION|PIPE_BUF|P_tmpdir"
    r"|sched_priority|TIME_UTC|TIMER_ABSTIME"
)
# The functions of the C library that a model's file is likely to be named after.
_GLOBALS = """
abs access acos acosh alarm asin asinh atan atanh ceil clock clone cos cosh div erf exit exp floor fma free
gamma index link log log10 log2 main nan nice pause pipe pow rand random read remainder remove rename round
select signal sin sinh sleep sqrt sync system tan tanh time trunc write y0 y1
"""
_RESERVED = frozenset((_KEYWORDS + _OURS + _MACROS).split())


def is_reserved(identifier: str) -> bool:
    return identifier in _RESERVED or _MACRO.fullmatch(identifier) is not None


def is_global(identifier: str) -> bool:
    return identifier in _GLOBALS.split()

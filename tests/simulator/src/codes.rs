//! The driver's result codes.

pub type Outcome<T = ()> = Result<T, i32>;

pub const INVALID_VALUE: i32 = 1;
pub const OUT_OF_MEMORY: i32 = 2;
pub const INVALID_DEVICE: i32 = 101;
pub const INVALID_CONTEXT: i32 = 201;
pub const NO_BINARY_FOR_GPU: i32 = 209;
pub const PEER_ACCESS_UNSUPPORTED: i32 = 217;
pub const UNSUPPORTED_PTX_VERSION: i32 = 222;
pub const INVALID_HANDLE: i32 = 400;
pub const ILLEGAL_STATE: i32 = 401;
pub const NOT_FOUND: i32 = 500;
pub const NOT_READY: i32 = 600;
pub const ILLEGAL_ADDRESS: i32 = 700;
pub const PEER_ACCESS_ALREADY_ENABLED: i32 = 704;
pub const ALREADY_REGISTERED: i32 = 712;
pub const CAPTURE_UNSUPPORTED: i32 = 900;
pub const CAPTURE_INVALIDATED: i32 = 901;
pub const CAPTURE_MERGE: i32 = 902;
pub const CAPTURE_UNMATCHED: i32 = 903;
pub const CAPTURE_UNJOINED: i32 = 904;
pub const CAPTURE_ISOLATION: i32 = 905;
pub const CAPTURED_EVENT: i32 = 907;

pub fn require(condition: bool, code: i32) -> Outcome {
    if condition { Ok(()) } else { Err(code) }
}

//! Buffers that are reused without being cleared, and that an idle connection does not hold.

use parking_lot::Mutex;

const POOLED_BUFFERS: usize = 16;
const MAX_POOLED_BYTES: usize = 5 << 20;

/// Bytes are added at the back and consumed at the front.
#[derive(Default)]
pub struct Buffer {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl Buffer {
    pub fn data(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    pub fn len(&self) -> usize {
        self.end - self.start
    }

    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    /// Returns `len` bytes of space behind the data. [`Self::filled`] makes them part of the data.
    pub fn room(&mut self, len: usize) -> &mut [u8] {
        if self.end + len > self.bytes.len() {
            self.bytes.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.len());
            self.bytes.resize(self.bytes.len().max(self.end + len), 0);
        }
        &mut self.bytes[self.end..self.end + len]
    }

    pub fn filled(&mut self, len: usize) {
        self.end += len;
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.room(bytes.len()).copy_from_slice(bytes);
        self.filled(bytes.len());
    }

    pub fn consume(&mut self, len: usize) {
        self.start += len;
        if self.is_empty() {
            (self.start, self.end) = (0, 0);
        }
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Self {
        Self { start: 0, end: bytes.len(), bytes }
    }
}

#[derive(Default)]
pub struct Pool(Mutex<Vec<Buffer>>);

impl Pool {
    pub fn take(&self) -> Buffer {
        self.0.lock().pop().unwrap_or_default()
    }

    pub fn give(&self, mut buffer: Buffer) {
        buffer.consume(buffer.len());
        let mut buffers = self.0.lock();
        if buffers.len() < POOLED_BUFFERS && (1..=MAX_POOLED_BYTES).contains(&buffer.bytes.len()) {
            buffers.push(buffer);
        }
    }
}

#[test]
fn data_survives_when_room_is_made() {
    let mut buffer = Buffer::from(b"abcdef".to_vec());
    buffer.consume(4);
    buffer.push(b"ghijk");
    assert_eq!(buffer.data(), b"efghijk");
}

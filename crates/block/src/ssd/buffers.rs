//! Page-aligned buffers for direct I/O, which are reused without being cleared.

use mica_format::PAGE;

const MAX_POOLED_BYTES: usize = 16 << 20;

pub struct AlignedBuffer {
    memory: Vec<u8>,
    len: usize,
}

impl AlignedBuffer {
    pub fn bytes(&mut self) -> &mut [u8] {
        let skip = self.memory.as_ptr().align_offset(PAGE);
        &mut self.memory[skip..][..self.len]
    }
}

#[derive(Default)]
pub struct BufferPool {
    /// Those at index `n` have room for 2^n bytes.
    free: Vec<Vec<Vec<u8>>>,
    pooled_bytes: usize,
}

fn size_class(len: usize) -> usize {
    len.next_power_of_two().ilog2() as usize
}

impl BufferPool {
    pub fn take(&mut self, len: usize) -> AlignedBuffer {
        let class = size_class(len);
        let pooled = self.free.get_mut(class).and_then(Vec::pop);
        self.pooled_bytes -= pooled.as_ref().map_or(0, Vec::len);
        AlignedBuffer { memory: pooled.unwrap_or_else(|| vec![0; (1 << class) + PAGE]), len }
    }

    pub fn give(&mut self, AlignedBuffer { memory, len }: AlignedBuffer) {
        if self.pooled_bytes + memory.len() <= MAX_POOLED_BYTES {
            let class = size_class(len);
            self.free.resize_with(self.free.len().max(class + 1), Vec::new);
            self.pooled_bytes += memory.len();
            self.free[class].push(memory);
        }
    }
}

#[test]
fn buffers_are_aligned_and_the_pool_is_bounded() {
    let mut pool = BufferPool::default();
    let mut buffers: Vec<_> = (1..200).map(|pages| pool.take(pages * PAGE)).collect();
    for (pages, buffer) in (1..).zip(&mut buffers) {
        assert_eq!(buffer.bytes().len(), pages * PAGE);
        assert!(buffer.bytes().as_ptr().addr().is_multiple_of(PAGE));
        buffer.bytes().fill(7);
    }
    buffers.into_iter().for_each(|buffer| pool.give(buffer));
    assert!(pool.pooled_bytes <= MAX_POOLED_BYTES);
    assert_eq!(pool.take(PAGE).bytes()[0], 7);
}

// An allocator for large results, which keeps freed blocks: touching new memory costs more than most kernels do.
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>

namespace {

constexpr size_t HUGE_PAGE = 2 << 20, SLOTS = 64;

// The header of an allocation. Its size keeps torch's alignment for the data behind it.
struct alignas(64) Block {
    size_t capacity;
};

std::atomic<size_t> live{0}, peak{0};
// Nobody waits for this lock, so a fork while it is held only turns reuse off in the child.
std::atomic<bool> busy{false};
Block* kept[SLOTS];  // oldest first
size_t count = 0, kept_bytes = 0;

// Gives the system advice about the whole huge pages within a block.
void advise(Block* block, int advice) {
    const size_t start = reinterpret_cast<size_t>(block + 1);
    const size_t first = (start + HUGE_PAGE - 1) & -HUGE_PAGE, last = (start + block->capacity) & -HUGE_PAGE;
    if (first < last) madvise(reinterpret_cast<void*>(first), last - first, advice);
}

Block* remove(size_t slot) {
    Block* block = kept[slot];
    std::copy(kept + slot + 1, kept + count--, kept + slot);
    kept_bytes -= block->capacity;
    return block;
}

// Removes and returns the newest kept block that is large enough and wastes at most a quarter, or null.
Block* take(size_t bytes) {
    if (busy.exchange(true)) return nullptr;
    Block* found = nullptr;
    for (size_t slot = count; slot-- && !found;) {
        if (kept[slot]->capacity >= bytes && kept[slot]->capacity - bytes <= bytes / 4) found = remove(slot);
    }
    busy = false;
    return found;
}

// Keeps a freed block. The pool holds at most twice the peak of live bytes, and a sixteenth of the machine's memory.
void release(void* data) {
    static const size_t ceiling = size_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE) / 16;
    Block* block = static_cast<Block*>(data) - 1;
    c10::profiledCPUMemoryReporter().Delete(data);
    live -= block->capacity;
    if (block->capacity < HUGE_PAGE || block->capacity > ceiling || busy.exchange(true)) return c10::free_cpu(block);
    while (count == SLOTS || (count && kept_bytes + block->capacity > std::min(ceiling, 2 * peak))) {
        c10::free_cpu(remove(0));
    }
#ifdef MADV_FREE
    advise(block, MADV_FREE);  // the system may take its pages when it runs short
#endif
    kept[count++] = block;
    kept_bytes += block->capacity;
    busy = false;
}

struct Pool final : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override {
        if (!bytes) return c10::GetDefaultCPUAllocator()->allocate(0);
        Block* block = take(bytes);
        if (!block) {
            block = new (c10::alloc_cpu(sizeof(Block) + bytes)) Block{bytes};
#ifdef MADV_HUGEPAGE
            advise(block, MADV_HUGEPAGE);
#endif
        }
        peak = std::max<size_t>(peak, live += block->capacity);
        c10::profiledCPUMemoryReporter().New(block + 1, bytes);
        return {block + 1, block + 1, release, c10::Device(c10::DeviceType::CPU)};
    }

    void copy_data(void* target, const void* source, size_t bytes) const override {
        std::memcpy(target, source, bytes);
    }
};

}  // namespace

// The allocator is never destroyed, since tensors may outlive this library's static objects.
extern "C" c10::Allocator* allocator() { return new Pool; }

// The C function behind each launch. It reads the tensors' addresses itself, which takes a fraction of the time that
// `data_ptr`, `struct` and ctypes take. It uses only CPython's stable ABI, and is given each function of that by
// address, so it needs no headers.
namespace {

typedef long long i64;
typedef struct Object Object;

// `calling.py` fills this, in the same order.
struct {
    char* (*bytes_as_string)(Object*);
    i64 (*as_integer)(Object*);
    double (*as_double)(Object*);
    Object* (*from_integer)(i64);
    Object* (*error_occurred)();
    void (*set_error)(Object*, const char*);
    void* (*release_gil)();
    void (*take_gil)(void*);
    Object* (*new_function)(const void*, Object*, Object*);
    void* (*data_pointer)(Object*);  // torch's, which throws for anything but a tensor that has a storage
    Object *runtime_error, *integer_class;
    __SIZE_TYPE__ class_offset;  // where an object keeps its class
} api;

// The start of the bytes that a launch function is bound to. The constants follow, and then a letter for each argument.
struct Header {
    int (*entry)(int, const void*);
    i64 threads, constants, arguments;
};

union Word {
    void* pointer;
    i64 integer;
    double real;
};

Object* class_of(Object* object) {
    return *reinterpret_cast<Object**>(reinterpret_cast<char*>(object) + api.class_offset);
}

Object* fail(const char* message) {
    api.set_error(api.runtime_error, message);
    return nullptr;
}

Object* launch(Object* bound, Object* const* arguments, __PTRDIFF_TYPE__ count) {
    const char* const bytes = api.bytes_as_string(bound);
    Header header;
    __builtin_memcpy(&header, bytes, sizeof header);
    if (count != header.arguments) return fail("a kernel was given the wrong number of arguments");
    Word* const words = static_cast<Word*>(__builtin_alloca((header.constants + count) * sizeof(Word)));
    __builtin_memcpy(words, bytes + sizeof header, header.constants * sizeof(Word));
    const char* const letters = bytes + sizeof header + header.constants * sizeof(Word);
    for (i64 n = 0; n < count; ++n) {
        Word& word = words[header.constants + n];
        if (letters[n] == 'T' && class_of(arguments[n]) != api.integer_class) {
            try {
                word.pointer = api.data_pointer(arguments[n]);
            } catch (...) {
                return fail("a kernel was given a tensor that has no storage");
            }
            if (!word.pointer) return fail("a kernel was given a tensor whose data is not allocated");
        } else if (letters[n] != 'd') {
            if ((word.integer = api.as_integer(arguments[n])) == -1 && api.error_occurred()) return nullptr;
        } else if ((word.real = api.as_double(arguments[n])) == -1 && api.error_occurred()) {
            return nullptr;
        }
    }
    void* const thread = api.release_gil();
    const int status = header.entry(header.threads, words);
    api.take_gil(thread);
    return api.from_integer(status);
}

// A PyMethodDef, with the flag METH_FASTCALL.
const struct {
    const char* name;
    decltype(launch)* function;
    int flags;
    const char* doc;
} definition = {"launch", launch, 0x80, nullptr};

}  // namespace

extern "C" void initialize(const void* table) { __builtin_memcpy(&api, table, sizeof api); }
extern "C" Object* bind(Object* bytes) { return api.new_function(&definition, bytes, nullptr); }

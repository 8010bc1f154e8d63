package libnccl

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"unsafe"
)

// parameters are those that this package passes to each function.
var parameters = map[string]string{
	"ncclGetUniqueId":          "ncclUniqueId *",
	"ncclCommInitRankConfig":   "ncclComm_t *, int, ncclUniqueId, int, ncclConfig_t *",
	"ncclCommInitRankScalable": "ncclComm_t *, int, int, int, ncclUniqueId *, ncclConfig_t *",
	"ncclCommFinalize":         "ncclComm_t",
	"ncclCommDestroy":          "ncclComm_t",
	"ncclCommAbort":            "ncclComm_t",
	"ncclCommGetAsyncError":    "ncclComm_t, ncclResult_t *",
	"ncclCommCount":            "ncclComm_t, int *",
	"ncclGroupStart":           "void",
	"ncclGroupEnd":             "void",
	"ncclAllReduce":            "const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t",
	"ncclAllGather":            "const void *, void *, size_t, ncclDataType_t, ncclComm_t, cudaStream_t",
	"ncclReduceScatter":        "const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t",
	"ncclBroadcast":            "const void *, void *, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t",
	"ncclSend":                 "const void *, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t",
	"ncclRecv":                 "void *, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t",
	"ncclMemAlloc":             "void **, size_t",
	"ncclMemFree":              "void *",
	"ncclCommRegister":         "ncclComm_t, void *, size_t, void **",
	"ncclCommDeregister":       "ncclComm_t, void *",
	"ncclCommWindowRegister":   "ncclComm_t, void *, size_t, ncclWindow_t *, int",
	"ncclCommWindowDeregister": "ncclComm_t, ncclWindow_t",
}

// TestAgainstARelease needs $NCCL_HOME, with include/nccl.h and lib/libnccl.so.2 of 2.27 or newer, but no GPU.
func TestAgainstARelease(t *testing.T) {
	home := os.Getenv("NCCL_HOME")
	if home == "" {
		t.Skip("$NCCL_HOME is not set")
	}
	lib, err := Load(filepath.Join(home, "lib", "libnccl.so.2"))
	if err != nil {
		t.Fatal(err)
	}
	if err := lib.check("call", 4); !lib.HasWindows() || !strings.Contains(err.Error(), "invalid argument") {
		t.Errorf("NCCL %v: %v", lib.Version, err)
	}
	source := "#include <stddef.h>\n#include <nccl.h>\n"
	for name, list := range parameters {
		source += fmt.Sprintf("_Static_assert(__builtin_types_compatible_p(__typeof__(%s), ncclResult_t(%s)), %[1]q);\n", name, list)
	}
	c := nonBlocking
	for name, value := range map[string]any{
		"ncclInt8": Int8, "ncclUint8": Uint8, "ncclInt32": Int32, "ncclUint32": Uint32, "ncclInt64": Int64, "ncclUint64": Uint64,
		"ncclFloat16": Float16, "ncclFloat32": Float32, "ncclFloat64": Float64, "ncclBfloat16": Bfloat16,
		"ncclFloat8e4m3": Float8e4m3, "ncclFloat8e5m2": Float8e5m2,
		"ncclSum": Sum, "ncclProd": Prod, "ncclMax": Max, "ncclMin": Min, "ncclAvg": Avg,
		"ncclSuccess": success, "ncclInProgress": inProgress, "NCCL_CONFIG_UNDEF_INT": undefined,
		"NCCL_WIN_COLL_SYMMETRIC": windowSymmetric, "NCCL_WIN_REQUIRED_ALIGNMENT": WindowAlignment,
		"NCCL_VERSION_CODE": lib.Version, "sizeof(ncclUniqueId)": unsafe.Sizeof(UniqueID{}),
		"AT(magic)": unsafe.Offsetof(c.magic), "AT(version)": unsafe.Offsetof(c.version), "AT(blocking)": unsafe.Offsetof(c.blocking),
		"AT(maxCTAs)": unsafe.Offsetof(c.maxCTAs), "AT(netName)": unsafe.Offsetof(c.netName),
		"AT(trafficClass)": unsafe.Offsetof(c.trafficClass), "AT(commName)": c.size,
	} {
		source += fmt.Sprintf("_Static_assert(%s == %d, %[1]q);\n", name, value)
	}
	// nccl.h needs only the handles' names from CUDA's headers.
	dir := t.TempDir()
	for name, text := range map[string]string{
		"check.c": source, "cuda_fp16.h": "", "cuda_runtime.h": "typedef struct Stream *cudaStream_t; typedef struct Event *cudaEvent_t;",
	} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	cc := exec.CommandContext(t.Context(), "cc", "-fsyntax-only", "-DAT(f)=offsetof(ncclConfig_t,f)", "-I", dir, "-I", filepath.Join(home, "include"), filepath.Join(dir, "check.c"))
	if output, err := cc.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, output)
	}
}

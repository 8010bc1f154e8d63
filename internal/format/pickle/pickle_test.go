package pickle

import (
	"bufio"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
)

var small = Limits{Depth: 8, String: 64, Keys: 4, Items: 500, Memory: 10_000}

func decode(body string) (*Data, error) {
	return Decode(bufio.NewReader(strings.NewReader("\x80\x04"+body)), small)
}

var integers = map[string]int64{
	"K\xff": 255, "M\x00\x01": 256, "J\xff\xff\xff\x7f": math.MaxInt32, "J\xfe\xff\xff\xff": -2, "J\x00\x00\x00\x20": 1 << 29,
	"\x8a\x00": 0, "\x8a\x01\x80": -128, "\x8a\x06\x00\x00\x00\x00\x00\x7f": 0x7f << 40,
	"\x8a\x09\xff\xff\xff\xff\xff\xff\xff\xff\x00": -1, // 2^64 - 1
	"I12345678901\n": 12345678901, "L-5L\n": -5,
}

func TestIntegers(t *testing.T) {
	for body, want := range integers {
		d, err := decode(body + ".")
		if err != nil {
			t.Fatalf("%q: %v", body, err)
		}
		if got, ok := d.Int(d.Root); !ok || int64(got) != want {
			t.Errorf("%q is %d, %v; want %d", body, got, ok, want)
		}
	}
	if d, err := decode("\x8a\x09\x00\x00\x00\x00\x00\x00\x00\x00\x01."); err != nil || d.Root != 0 {
		t.Errorf("2^64 gave %+v, %v", d, err)
	}
}

// Python memoises a list while it is empty, and fills it afterwards.
const sharedList = "}\x94(\x8c\x01a]\x94(\x8c\x01xNe\x8c\x01bh\x01u."

func TestSharedListHasItsItems(t *testing.T) {
	d, err := decode(sharedList)
	if err != nil {
		t.Fatal(err)
	}
	if items := d.Items(d.Get(d.Root, "b")); len(items) != 2 || d.Text(items[0]) != "x" || d.Get(d.Root, "x") != 0 {
		t.Errorf("got %v", items)
	}
}

var refused = map[string]string{
	"cos\nsystem\n.":                       "byte 2: the pickle refers to Python code or objects (GLOBAL)",
	"\x8c\x02os\x8c\x06system\x93.":        "STACK_GLOBAL",
	"N)R.":                                 "REDUCE",
	"NQ.":                                  "BINPERSID",
	"P1\n.":                                "PERSID",
	"\x8f.":                                "opcode 0x8f",
	"]\x94h\x00a.":                         "contains itself",
	"]\x94}Nh\x00sa.":                      "contains itself",
	strings.Repeat("(", 9):                 "nested deeper than the limit of 8",
	"N" + strings.Repeat("\x85", 9):        "nested deeper",
	"]]]]]]]]]aaaaaaaa.":                   "nested deeper",
	"\x8d\xff\xff\xff\xff\xff\xff\xff\x7f": "string is longer than the limit of 64 B",
	"(NNNNNNNNNNd.":                        "limit of 4 keys",
	strings.Repeat("N", 501):               "limit of 500 items",
	"]" + strings.Repeat("Na", 501):        "limit of 500 items",
	"]" + strings.Repeat("(]]]e", 200):     "to decode",
	"Nr\xff\xff\xff\x7f.":                  "memo is larger",
	"N" + strings.Repeat("\x94", 3000):     "memo is larger",
	"h\x00.":                               "not defined",
	"Ne.":                                  "lacks its mark",
	"](a.":                                 "lacks its operand",
	"NNa.":                                 "do not suit",
	"}(Nu.":                                "do not suit",
	"I" + strings.Repeat("9", 99) + "\n.":  "malformed",
	"\x8c\x05ab":                           "cut short",
	"I12":                                  "cut short",
	"N":                                    "cut short",
}

func TestContainersGrowApart(t *testing.T) {
	const list, dict = "](K\x01K\x02e", "}\x8c\x01aK\x01s"
	d, err := decode("(" + list + list + "K\x03a" + list + dict + dict + "\x8c\x01bK\x02s\x8c\x01aK\x03sl.")
	if err != nil {
		t.Fatal(err)
	}
	all := d.Items(d.Root)
	values := slices.Concat(d.Items(all[0]), d.Items(all[1]), d.Items(all[2]))
	var got []uint64
	for _, v := range append(values, d.Get(all[3], "a"), d.Get(all[3], "b"), d.Get(all[4], "a"), d.Get(all[4], "b")) {
		n, _ := d.Int(v)
		got = append(got, n)
	}
	if want := []uint64{1, 2, 1, 2, 3, 1, 2, 1, 0, 3, 2}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestRefusals(t *testing.T) {
	for body, want := range refused {
		if _, err := decode(body); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%.40q: got %v, want %q", body, err, want)
		}
	}
}

func TestEmptyListsAreRefusedEarly(t *testing.T) {
	bomb := strings.NewReader(strings.Repeat("]", 2<<20))
	_, err := Decode(bufio.NewReader(bomb), Limits{Depth: 8, Items: 1 << 30, Memory: 1 << 30})
	if !strings.Contains(fmt.Sprint(err), "8 times its size") || bomb.Len() < 1<<20 {
		t.Errorf("got %v with %d bytes unread", err, bomb.Len())
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(sharedList)
	for body := range integers {
		f.Add(body + ".")
	}
	for body := range refused {
		f.Add(body)
	}
	f.Fuzz(func(t *testing.T, body string) {
		d, err := decode(body)
		if err != nil {
			return
		}
		// Each container being deeper than all that it holds rules out cycles.
		for i := range d.containers.len {
			parent := d.containers.at(i)
			for _, v := range d.store.items(parent) {
				if (v.IsList() || v.IsDict()) && d.containers.at(v.index()).depth >= parent.depth || int(parent.depth) > small.Depth {
					t.Fatalf("container %d has depth %d", i, parent.depth)
				}
			}
		}
	})
}

package simulator

import (
	"math/rand/v2"
	"slices"
	"unicode/utf8"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
)

// maxValueBytes is the size above which a value is always chunked.
const maxValueBytes = 1 << 20

// chunk spreads values over messages. It cuts the large ones, and each of the
// others with the given probability, possibly more than once.
func chunk(values []*structpb.Value, random *rand.Rand, probability float64) []*spannerpb.PartialResultSet {
	const maxRandomCuts = 3
	current := &spannerpb.PartialResultSet{}
	messages := []*spannerpb.PartialResultSet{current}
	for _, value := range values {
		for cuts := 0; mergeable(value); {
			offset := maxValueBytes
			if size := proto.Size(value); size <= maxValueBytes {
				cuts++
				if cuts > maxRandomCuts || random.Float64() >= probability {
					break
				}
				offset = random.IntN(size)
			}
			head, tail := cut(value, offset)
			current.Values, current.ChunkedValue = append(current.Values, head), true
			current, value = &spannerpb.PartialResultSet{}, tail
			messages = append(messages, current)
		}
		current.Values = append(current.Values, value)
	}
	return messages
}

func mergeable(v *structpb.Value) bool {
	switch v.GetKind().(type) {
	case *structpb.Value_StringValue, *structpb.Value_ListValue:
		return true
	}
	return false
}

// cut divides a string or list near a byte offset, so that the rules on
// PartialResultSet.values merge the parts back: strings and lists are joined,
// and so are the elements at the seam if the first is a string or list.
func cut(v *structpb.Value, offset int) (head, tail *structpb.Value) {
	if s, ok := v.GetKind().(*structpb.Value_StringValue); ok {
		n := min(offset, len(s.StringValue))
		for n > 0 && n < len(s.StringValue) && !utf8.RuneStart(s.StringValue[n]) {
			n--
		}
		return text(s.StringValue[:n]), text(s.StringValue[n:])
	}
	elements := v.GetListValue().GetValues()
	if len(elements) == 0 {
		return list(), list()
	}
	i := 0
	for ; i < len(elements)-1 && proto.Size(elements[i]) <= offset; i++ {
		offset -= proto.Size(elements[i])
	}
	if !mergeable(elements[i]) {
		return list(elements[:i+1]...), list(elements[i+1:]...)
	}
	head, tail = cut(elements[i], offset)
	return list(append(slices.Clip(elements[:i]), head)...), list(append([]*structpb.Value{tail}, elements[i+1:]...)...)
}

package jsonscan_test

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/jsonscan"
)

func FuzzScanner(f *testing.F) {
	for _, text := range []string{
		`{"a":[1,20,-3,0,1.5e3,true,false,null,{"b\n":"é"}], "":{ }}`,
		`[[[[[[[[1]]]]]]]]`, `[01]`, `[1,]`, `{"a"1}`, `{null:1}`, `{"a":1,}`,
		`nullx`, `[1 2]`, `"12345678901234\"56"`, "\"1234567\x1f9\"",
		"\"12345678\xff01234567\"", `"\ud800"`, `"123456789`, "1\x00", ``,
	} {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		var s jsonscan.Scanner
		s.Reset(text)
		value := s.Value()
		require.Equal(t, jsontext.Value(text).IsValid(jsontext.AllowDuplicateNames(true)), s.Done())
		if s.Done() {
			require.Equal(t, strings.TrimSpace(string(text)), string(value))
		}
	})
}

func FuzzMembersAgreeWithTheJSONLibrary(f *testing.F) {
	for _, text := range []string{
		`{}`, `{"a\\":"\\\"","\u0062":[[],{"c":"]}"}],"":null}`, `{ "é" : -1.5e3 , "b":[[[[[["\""]]]]]] }`,
		`[0, "é",{"a":1}]`, `{"a":"`, `{"`, `[,]`, `7`, ``,
	} {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		object, array := map[string]json.RawMessage{}, []json.RawMessage{}
		for name, value := range jsonscan.Members(text) {
			from, to := jsonscan.Span(text, value)
			require.Equal(t, value, text[from:to])
			object[string(name)] = value
			array = append(array, value)
		}
		if !jsontext.Value(text).IsValid() {
			return
		}
		switch jsontext.Value(text).Kind() {
		case '{':
			var want map[string]json.RawMessage
			require.NoError(t, json.Unmarshal(text, &want))
			require.Equal(t, want, object)
		case '[':
			var want []json.RawMessage
			require.NoError(t, json.Unmarshal(text, &want))
			require.Equal(t, want, array)
		}
	})
}

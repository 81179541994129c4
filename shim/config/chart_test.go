package config

import (
	"encoding/json"
	"flag"
	"os"
	"reflect"
	"regexp"
	"testing"

	"go.yaml.in/yaml/v3"
)

const chartSchema = "../../deploy/helm/criguard/values.schema.json"

var update = flag.Bool("update", false, "rewrite the chart's schema")

// keySchema is a JSON schema that says only which keys there are. Values are for the parser to judge.
type keySchema struct {
	Properties map[string]keySchema `json:"properties,omitzero"`
	Others     *bool                `json:"additionalProperties,omitzero"`
	Items      *keySchema           `json:"items,omitzero"`
}

// schemaOf describes the part of the file's layout that has the given key.
func schemaOf(key string, layout reflect.Type) keySchema {
	section := keySchema{Properties: map[string]keySchema{}, Others: new(false)}
	switch {
	case key == "exec":
		for _, name := range Keys() {
			section.Properties[name] = keySchema{}
		}
	case layout == reflect.TypeFor[yaml.Node]():
		return keySchema{}
	case layout.Kind() == reflect.Pointer:
		return schemaOf(key, layout.Elem())
	case layout.Kind() == reflect.Slice:
		return keySchema{Items: new(schemaOf(key, layout.Elem()))}
	default:
		for field := range layout.Fields() {
			name := field.Tag.Get("yaml")
			section.Properties[name] = schemaOf(name, field.Type)
		}
	}
	return section
}

func TestChartSchema(t *testing.T) {
	const indent = "    "
	generated, err := json.MarshalIndent(schemaOf("", reflect.TypeFor[fileKeys]()), indent, "  ")
	if err != nil {
		t.Fatal(err)
	}
	current, err := os.ReadFile(chartSchema)
	if err != nil {
		t.Fatal(err)
	}
	const name = indent + `"configKeys": `
	definition := regexp.MustCompile(`(?ms)^` + name + `\{.*?^` + indent + `\}`)
	if string(definition.Find(current)) == name+string(generated) {
		return
	}
	if !*update {
		t.Fatal("the chart's schema has other keys than the file: run make chart-schema")
	}
	if err := os.WriteFile(chartSchema, definition.ReplaceAllLiteral(current, []byte(name+string(generated))), 0o644); err != nil {
		t.Fatal(err)
	}
}
